# The public geometry of Llama-3-8B, for a multiple of 4 GPUs.
format: yunmo-recipe-v1
extends: dense-1b
patches:
  fused-loss:
    chunk_tokens: 8192 # a whole micro-batch
megatron:
  num-layers: 32
  hidden-size: 4096
  ffn-hidden-size: 14_336

  use-distributed-optimizer: true
  overlap-grad-reduce: true
  overlap-param-gather: true
  tensor-model-parallel-size: 2
  sequence-parallel: true
  pipeline-model-parallel-size: 2
  seq-length: 8192
  micro-batch-size: 1
  global-batch-size: 512
