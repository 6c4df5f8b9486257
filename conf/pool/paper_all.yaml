# @package _global_
# All eleven models of the paper. Five are retired or about to be, and their presets say what to
# use. `models=[published:all]` reads the released scores of them all.
models:
  - qwen2.5-0.5b-instruct
  - qwen2.5-3b-instruct
  - qwen2.5-7b-instruct
  - qwen2.5-14b-instruct
  - llama-3.1-8b-instruct
  - llama-3.1-70b-api
  - llama-3.3-70b-api
  - llama-4-maverick-api
  - gpt-4o
  - gpt-4.1
  - gemini-2.5-flash-lite
