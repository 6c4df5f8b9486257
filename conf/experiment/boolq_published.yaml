# @package _global_
# The authors' BoolQ prompts and segments, to compare with their released scores.
defaults:
  - override /task: boolq

ablation:
  rules: published
models: [HuggingFaceTB/SmolLM2-135M-Instruct, "published:gpt-4o"]
analyses: [heatmaps, cross, baselines]
