# @package _global_
defaults:
  - override /task: boolq

ablation:
  unit: sentence
