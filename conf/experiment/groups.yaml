# @package _global_
# Fidelity by kind of pair.
defaults:
  - override /task: boolq

analyses: [groups]
