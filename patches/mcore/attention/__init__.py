"""Attention and MLA: the core attention, rotary embeddings, segments and context parallelism."""
