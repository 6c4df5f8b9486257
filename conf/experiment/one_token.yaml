# @package _global_
# One token against log-sum-exp.
defaults:
  - override /task: boolq

analyses: [one_token]
