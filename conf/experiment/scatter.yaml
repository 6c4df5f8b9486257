# @package _global_
# Each model against the target.
defaults:
  - override /task: boolq

analyses: [scatter]
