# @package _global_
# Interventions on the system prompt: GEPA, prompt transfer and voice transplant.
defaults:
  - override /task: anli_r3

task:
  limit: 400
ablation:
  unit: none
analyses: [heatmaps]
system_prompts:
  enabled: true
  reflector: gpt-5.2
