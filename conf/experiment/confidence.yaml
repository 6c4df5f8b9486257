# @package _global_
# Fidelity by confidence.
defaults:
  - override /task: boolq

analyses: [confidence]
