# @package _global_
# Prediction fidelity within each true answer, for every pair.
defaults:
  - override /task: boolq

analyses: [within_answers_pairs]
