# @package _global_
# The effect of an ablation at each layer.
defaults:
  - override /task: boolq

analyses: [layer_changes]
