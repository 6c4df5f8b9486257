# @package _global_
# Logit lens.
defaults:
  - override /task: boolq

analyses: [lens]
