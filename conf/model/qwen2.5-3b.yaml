id: Qwen/Qwen2.5-3B
family: qwen
template: plain
