"""Fewer passes over memory, and fewer launches, for the same maths. Plain PyTorch, Triton and Liger."""
