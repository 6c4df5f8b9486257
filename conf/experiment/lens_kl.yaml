# @package _global_
# Distance to the final layer.
defaults:
  - override /task: boolq

analyses: [lens_kl]
