"""Rows, prompts and segments. Nothing here needs JAX."""
