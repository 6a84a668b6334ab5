# Llama 3.2 1B's geometry, with untied embeddings.
format: yunmo-recipe-v1
patches:
  activation-checkpointing: false # at this length the activations fit
  fused-loss:
    chunk_tokens: 32_768 # a whole micro-batch
    softmax_in_product: true
megatron:
  num-layers: 16
  hidden-size: 2048
  ffn-hidden-size: 8192
  num-attention-heads: 32
  group-query-attention: true
  num-query-groups: 8
  vocab-size: 128_256
  position-embedding-type: rope
  rotary-base: 500_000
  normalization: RMSNorm
  swiglu: true
  disable-bias-linear: true
  untie-embeddings-and-output-weights: true
  hidden-dropout: 0
  attention-dropout: 0
  bf16: true

  seq-length: 4096
  micro-batch-size: 8
  global-batch-size: 16
  train-iters: 1000
  lr: 3e-4
  lr-decay-style: cosine
  lr-warmup-fraction: 0.02
  weight-decay: 0.1
  adam-beta2: 0.95
  log-interval: 10
