# @package _global_
# Whole residuals against log-odds.
defaults:
  - override /task: boolq

analyses: [cka]
