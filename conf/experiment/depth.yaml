# @package _global_
# Fidelity at depth.
defaults:
  - override /task: boolq

analyses: [depth]
