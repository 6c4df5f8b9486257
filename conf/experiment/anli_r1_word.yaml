# @package _global_
defaults:
  - override /task: anli_r1

ablation:
  unit: word
  sample: 10000
