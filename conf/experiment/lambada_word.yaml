# @package _global_
defaults:
  - override /task: lambada

ablation:
  unit: word
  sample: 10000
