# @package _global_
# Direct logit attribution.
defaults:
  - override /task: boolq

analyses: [dla]
