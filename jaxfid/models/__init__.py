"""One Flax decoder for every family, and the ways to fill it with weights."""
