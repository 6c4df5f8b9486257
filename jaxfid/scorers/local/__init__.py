"""Open weights on this run's devices: from a conversation to tokens, and on to scores."""
