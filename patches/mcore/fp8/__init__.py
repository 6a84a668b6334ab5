"""FP8 on Megatron's local layers."""
