# @package _global_
defaults:
  - override /task: race

ablation:
  unit: word
  sample: 10000
