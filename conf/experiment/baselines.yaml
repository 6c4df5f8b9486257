# @package _global_
# Length and position alone.
defaults:
  - override /task: boolq

analyses: [baselines]
