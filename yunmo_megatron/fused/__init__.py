"""Fused GPU operations: the same maths in fewer kernel launches and passes over memory. Built on Triton and Liger."""
