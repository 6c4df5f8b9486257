id: Qwen/Qwen3.5-9B
family: qwen
