# @package _global_
# A model's attention against its own attributions.
defaults:
  - override /task: boolq

analyses: [own_attention]
