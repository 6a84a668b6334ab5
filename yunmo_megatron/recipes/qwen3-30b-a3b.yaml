# The public geometry of Qwen3-30B-A3B, for a multiple of 16 GPUs in nodes of eight.
format: yunmo-recipe-v1
patches:
  fused-loss:
    softmax_in_product: true
megatron:
  num-layers: 48
  hidden-size: 2048
  ffn-hidden-size: 6144
  num-attention-heads: 32
  group-query-attention: true
  num-query-groups: 4
  kv-channels: 128
  qk-layernorm: true
  vocab-size: 151_936
  position-embedding-type: rope
  rotary-base: 1_000_000
  normalization: RMSNorm
  norm-epsilon: 1e-6
  swiglu: true
  disable-bias-linear: true
  untie-embeddings-and-output-weights: true
  num-experts: 128
  moe-router-topk: 8
  moe-ffn-hidden-size: 768
  moe-aux-loss-coeff: 1e-3
  moe-router-dtype: fp32
  moe-token-dispatcher-type: alltoall
  hidden-dropout: 0
  attention-dropout: 0
  bf16: true

  pipeline-model-parallel-size: 2
  expert-model-parallel-size: 8
  use-distributed-optimizer: true
  overlap-grad-reduce: true
  seq-length: 8192
  micro-batch-size: 1
  global-batch-size: 512
  train-iters: 1000
  lr: 3e-4
  lr-decay-style: cosine
  lr-warmup-fraction: 0.02
  weight-decay: 0.1
  adam-beta2: 0.95
  log-interval: 10
