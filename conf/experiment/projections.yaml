# @package _global_
# RV against projection size.
defaults:
  - override /task: boolq

analyses: [projections]
