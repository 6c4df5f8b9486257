id: Qwen/Qwen3-30B-A3B
family: qwen
