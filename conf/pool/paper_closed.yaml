# @package _global_
# The paper's closed models.
models:
  - gpt-4o
  - gpt-4.1
  - gemini-2.5-flash-lite
