# The size of `tiny`, with grouped-query attention and rotary embeddings: Llama's form.
format: yunmo-recipe-v1
patches:
  cpu: auto
megatron:
  num-layers: 4
  hidden-size: 64
  ffn-hidden-size: 192
  num-attention-heads: 8
  group-query-attention: true
  num-query-groups: 2
  position-embedding-type: rope
  normalization: RMSNorm
  swiglu: true
  disable-bias-linear: true
  untie-embeddings-and-output-weights: true
  hidden-dropout: 0
  attention-dropout: 0

  seq-length: 128
  micro-batch-size: 2
  global-batch-size: 8
  train-iters: 200
  lr: 6e-3
  lr-decay-style: cosine
  lr-decay-iters: 200
  lr-warmup-iters: 5
  min-lr: 0
  weight-decay: 0.1
  adam-beta2: 0.95
  log-interval: 1
  num-workers: 0
