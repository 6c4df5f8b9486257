id: Qwen/Qwen2.5-32B
family: qwen
template: plain
