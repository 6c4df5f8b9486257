# @package _global_
# The gain over random directions.
defaults:
  - override /task: boolq

analyses: [depth_gain]
