# @package _global_
defaults:
  - override /task: race

ablation:
  unit: sentence
