"""The token-tree engine: the only way that local models are run."""
