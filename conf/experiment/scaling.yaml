# @package _global_
# Log-odds by model size.
defaults:
  - override /task: boolq

analyses: [scaling]
