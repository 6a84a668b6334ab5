"""The longer checks and memory estimates of the built-in patches. They import neither torch nor Megatron."""
