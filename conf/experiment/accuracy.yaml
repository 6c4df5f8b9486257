# @package _global_
# Accuracy.
defaults:
  - override /task: boolq

analyses: [accuracy]
