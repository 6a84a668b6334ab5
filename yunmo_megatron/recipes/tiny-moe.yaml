# `tiny` with routed and shared experts after its first layer.
format: yunmo-recipe-v1
extends: tiny
megatron:
  hybrid-layer-pattern: K-KEKE+E
  num-experts: 4
  moe-router-topk: 2
  moe-ffn-hidden-size: 64
  moe-shared-expert-intermediate-size: 64
  moe-router-score-function: sigmoid
  moe-router-enable-expert-bias: true
  moe-router-load-balancing-type: none
  moe-router-dtype: fp32
