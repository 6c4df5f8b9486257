# @package _global_
# Every per-layer analysis.
defaults:
  - override /task: boolq

analyses: [lens, lens_kl, dla, layer_changes, depth]
