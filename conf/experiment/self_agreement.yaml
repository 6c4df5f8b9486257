# @package _global_
# Agreement of a model with itself.
defaults:
  - override /task: boolq

analyses: [self_agreement]
api:
  repeat: true
