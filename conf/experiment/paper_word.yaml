# @package _global_
# The same for a sample of each task's words.
defaults:
  - paper
  - _self_

ablation:
  unit: word
  sample: 10000
