"""The way into Megatron's `pretrain()`. Planning a run imports neither torch nor Megatron; running it does."""
