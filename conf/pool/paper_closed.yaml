# @package _global_
# The paper's closed models, which retire in January 2027. +pool=closed holds current ones.
models:
  - gpt-4o
  - gpt-4.1
  - gemini-2.5-flash-lite
