# @package _global_
# Log-odds by true answer.
defaults:
  - override /task: boolq

analyses: [histograms]
