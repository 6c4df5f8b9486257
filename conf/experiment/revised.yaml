# @package _global_
# The revised method on one task: the whole dialog, and RV where there are more than two labels.
defaults:
  - override /task: boolq

task:
  readout: labels
ablation:
  scope: all
  rules: published
