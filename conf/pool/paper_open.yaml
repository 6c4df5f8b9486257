# @package _global_
# The models whose internals the paper studies.
models:
  - qwen2.5-0.5b-instruct
  - qwen2.5-3b-instruct
  - qwen2.5-7b-instruct
  - qwen2.5-14b-instruct
  - llama-3.1-8b-instruct
