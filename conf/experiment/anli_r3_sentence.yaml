# @package _global_
defaults:
  - override /task: anli_r3

ablation:
  unit: sentence
