"""Hugging Face models in and out, tensor by tensor, with neither a model in memory nor ranks."""
