# The public geometry of Kimi-Linear-48B-A3B, for a multiple of 32 GPUs in nodes of eight.
format: yunmo-recipe-v1
extends: hybrid-1b
patches:
  activation-checkpointing:
    keep_layers: 6 # of the first stage's 14
    keep_more_per_stage: 4
  muonclip:
    buffer_layout: compact # padded buffers would grow with the job
  ulysses:
megatron:
  hybrid-layer-pattern: K-KEKE+EKEKEKE|+EKEKEKE+EKEKE|KE+EKEKEKE+EKE|KEKE+EKEKE+E
  hidden-size: 2304
  ffn-hidden-size: 9216
  num-attention-heads: 32
  linear-num-key-heads: 32
  linear-num-value-heads: 32
  vocab-size: 163_840
  num-experts: 256
  moe-router-topk: 8
  moe-ffn-hidden-size: 1024
  moe-shared-expert-intermediate-size: 1024
  moe-router-score-function: sigmoid
  moe-router-enable-expert-bias: true
  moe-router-topk-scaling-factor: 2.446
  moe-router-load-balancing-type: none
  moe-router-dtype: fp32
  moe-token-dispatcher-type: alltoall

  pipeline-model-parallel-size: 4
  context-parallel-size: 2
  expert-model-parallel-size: 8
  use-distributed-optimizer: true
  overlap-grad-reduce: true
  dataloader-inter-document-masking: true
  global-batch-size: 1024
