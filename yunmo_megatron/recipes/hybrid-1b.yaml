# Sixteen mixers in Kimi-Linear's form, three KDA and then one MLA, each followed by SwiGLU.
format: yunmo-recipe-v1
model:
  kda_two_stage_gates: true
  mla_rotary: false
  mla_latent_norm_eps: 1e-6
patches:
  fused-loss:
    softmax_in_product: true
megatron:
  hybrid-layer-pattern: K-K-K-+-K-K-K-+-K-K-K-+-K-K-K-+-
  hidden-size: 2048
  ffn-hidden-size: 8192
  num-attention-heads: 16
  linear-num-key-heads: 16
  linear-num-value-heads: 16
  linear-key-head-dim: 128
  linear-value-head-dim: 128
  kv-lora-rank: 512
  qk-head-dim: 128
  qk-pos-emb-head-dim: 64
  v-head-dim: 128
  vocab-size: 128_256
  rope-type: rope
  position-embedding-type: none
  normalization: RMSNorm
  swiglu: true
  disable-bias-linear: true
  untie-embeddings-and-output-weights: true
  hidden-dropout: 0
  attention-dropout: 0
  bf16: true

  seq-length: 32_768
  micro-batch-size: 1 # with no global batch size, each data-parallel rank takes one sample a step
  train-iters: 1000
  lr: 3e-4
  lr-decay-style: cosine
  lr-warmup-fraction: 0.02
  weight-decay: 0.1
  adam-beta2: 0.95
  log-interval: 10
