"""`make accelerator`: parity, the choice of attention and the benchmark, on a new machine."""
