"""Recomputing layers in the backward pass, whole or segment by segment."""
