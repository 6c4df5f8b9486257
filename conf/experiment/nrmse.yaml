# @package _global_
# Error in both directions.
defaults:
  - override /task: boolq

analyses: [nrmse]
