# @package _global_
# Ways of summing attention, against each other.
defaults:
  - override /task: boolq

analyses: [attention_methods]
