# A Gated DeltaNet and attention hybrid in Qwen3.5's form, small enough to train on CPU.
format: yunmo-recipe-v1
extends: tiny-dense
model:
  gdn_plain_output_norm: true
megatron:
  hybrid-layer-pattern: G-G-G-*-
  num-layers: 8
  linear-num-key-heads: 2
  linear-num-value-heads: 4
  linear-key-head-dim: 16
  linear-value-head-dim: 8
  attention-output-gate: true
  qk-layernorm: true
  rotary-percent: 0.25
  apply-layernorm-1p: true
