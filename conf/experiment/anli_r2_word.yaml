# @package _global_
defaults:
  - override /task: anli_r2

ablation:
  unit: word
  sample: 10000
