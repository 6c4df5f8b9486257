# @package _global_
# Fidelity of every pair.
defaults:
  - override /task: boolq

analyses: [heatmaps]
