# @package _global_
defaults:
  - override /task: boolq

ablation:
  unit: word
  sample: 10000
