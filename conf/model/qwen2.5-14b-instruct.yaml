id: Qwen/Qwen2.5-14B-Instruct
family: qwen
