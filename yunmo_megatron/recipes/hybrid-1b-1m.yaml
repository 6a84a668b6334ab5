# `hybrid-1b` at a million tokens, packed or as one document, on one 80 GB GPU, with 64 GiB of host memory for the layers' inputs.
format: yunmo-recipe-v1
extends: hybrid-1b
engine:
  recurrent_segment_tokens: 32_768 # on shorter ones the GPU waits for the host
  feed_forward_chunk_tokens: 32_768
  feed_forward_serial_backward: true
patches:
  muonclip:
  activation-offload:
  attention-init:
    segment_tokens: 131_072
megatron:
  seq-length: 1_048_576
  dataloader-inter-document-masking: true
  log-interval: 1
