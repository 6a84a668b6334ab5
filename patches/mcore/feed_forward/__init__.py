"""MLPs and experts: fused paths, and chunks of tokens."""
