# @package _global_
# Magnitude against alignment.
defaults:
  - override /task: boolq

analyses: [magnitude_alignment]
