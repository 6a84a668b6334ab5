# A KDA and MLA hybrid in Kimi-Linear's form, small enough to train on CPU.
format: yunmo-recipe-v1
patches:
  cpu: auto
model:
  kda_two_stage_gates: true
  mla_rotary: false
  mla_latent_norm_eps: 1e-6
megatron:
  hybrid-layer-pattern: K-K-K-+-
  hidden-size: 64
  ffn-hidden-size: 192
  num-attention-heads: 4
  linear-num-key-heads: 4
  linear-num-value-heads: 4
  linear-key-head-dim: 16
  linear-value-head-dim: 16
  kv-lora-rank: 32
  qk-head-dim: 16
  qk-pos-emb-head-dim: 8
  v-head-dim: 16
  rope-type: rope
  position-embedding-type: none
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
