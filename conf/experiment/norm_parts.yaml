# @package _global_
# Direct and indirect parts of the final norm.
defaults:
  - override /task: boolq

analyses: [norm_parts]
