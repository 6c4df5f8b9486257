"""The mixers and MLPs that a layer is made of, as Flax modules.

The residual stream, the norms and every accumulation are float32. `dtype` is the precision
of what enters a matrix product.
"""
