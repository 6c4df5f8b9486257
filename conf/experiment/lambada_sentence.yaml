# @package _global_
defaults:
  - override /task: lambada

ablation:
  unit: sentence
