# @package _global_
# Representation against cross-level fidelity.
defaults:
  - override /task: boolq

analyses: [repr_cross]
