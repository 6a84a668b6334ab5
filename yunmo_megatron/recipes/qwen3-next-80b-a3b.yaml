# The public geometry of Qwen3-Next-80B-A3B, for a multiple of 32 GPUs in nodes of eight.
format: yunmo-recipe-v1
extends: qwen3-30b-a3b
model:
  gdn_plain_output_norm: true
megatron:
  hybrid-layer-pattern: GEGEGE*EGEGEGE*EGEGEGE*E|GEGEGE*EGEGEGE*EGEGEGE*E|GEGEGE*EGEGEGE*EGEGEGE*E|GEGEGE*EGEGEGE*EGEGEGE*E
  num-layers: 96
  ffn-hidden-size: 5120
  num-attention-heads: 16
  num-query-groups: 2
  kv-channels: 256
  attention-output-gate: true
  rotary-base: 10_000_000
  rotary-percent: 0.25
  apply-layernorm-1p: true
  linear-num-key-heads: 16
  linear-num-value-heads: 32
  num-experts: 512
  moe-router-topk: 10
  moe-ffn-hidden-size: 512
  moe-shared-expert-intermediate-size: 512
  moe-shared-expert-gate: true

  pipeline-model-parallel-size: 4
  dataloader-inter-document-masking: true
  seq-length: 32_768
