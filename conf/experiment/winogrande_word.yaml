# @package _global_
defaults:
  - override /task: winogrande

ablation:
  unit: word
  sample: 10000
