# @package _global_
# Activation patching at the readout position.
defaults:
  - override /task: boolq

signals: [patching]
analyses: [patching]
