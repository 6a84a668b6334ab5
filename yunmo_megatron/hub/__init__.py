"""Converting between Hugging Face's files and Megatron's checkpoints, one tensor at a time, in a single process.

Nothing here depends on a model's architecture: that is in `yunmo_megatron.model.families`.
"""
