# @package _global_
# Cross-level fidelity.
defaults:
  - override /task: boolq

analyses: [cross]
