# @package _global_
# Prediction fidelity within each true answer.
defaults:
  - override /task: boolq

analyses: [within_answers]
