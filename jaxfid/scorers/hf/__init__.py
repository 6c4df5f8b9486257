"""Any causal language model that transformers can run: slower than the engine, and as exact."""
