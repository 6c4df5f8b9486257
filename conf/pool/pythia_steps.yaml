# @package _global_
# Pythia 70M through its training, from the first step to the last.
models:
  - id: pythia-70m
    revisions: [step0, step1000, step4000, step16000, step32000, step64000, step96000, step143000]
