"""A file for each family of models. Each lists its own in `FAMILIES`, and is found by name.

To add one, start from olmo.py: map the fields of config.json to the parts in architecture.py, and
name the tensors. Weights with the same name are read side by side from one fused tensor, and
`Stored` describes other layouts. List any fields that transformers' class lacks in `accepts`.

Then add a tiny config to `CASES` in tests/support/families.py, with windows and caps small enough
to matter, and run `pytest tests/engine/test_families.py -k NAME`.
"""
