"""A file for each family of models. Each lists its own in `FAMILIES`, and is found by name."""
