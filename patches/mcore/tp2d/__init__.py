"""Megatron's layers on a two-dimensional grid of tensor-parallel ranks."""
