# @package _global_
# Base and instruct models by size.
models:
  - qwen2.5-0.5b
  - qwen2.5-0.5b-instruct
  - qwen2.5-3b
  - qwen2.5-3b-instruct
  - qwen2.5-7b
  - qwen2.5-7b-instruct
  - qwen2.5-14b
  - qwen2.5-14b-instruct
  - qwen2.5-32b
  - qwen2.5-32b-instruct
