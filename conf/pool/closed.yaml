# @package _global_
# One closed model of each vendor. All three give only text, and are sampled.
models:
  - gpt-6.2-sol
  - claude-sonnet-5-6
  - gemini-3.8-flash
