# @package _global_
defaults:
  - override /task: winogrande

ablation:
  unit: sentence
