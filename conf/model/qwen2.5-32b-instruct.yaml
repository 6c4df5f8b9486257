id: Qwen/Qwen2.5-32B-Instruct
family: qwen
