# @package _global_
# Spearman against r².
defaults:
  - override /task: boolq

analyses: [spearman]
