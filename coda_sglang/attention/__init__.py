"""Attention over a paged KV cache, one cohort at a time. Nothing here imports SGLang."""
