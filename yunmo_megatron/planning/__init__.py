"""What a run will do, worked out from its settings before torch or Megatron is imported."""
