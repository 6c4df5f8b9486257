id: Qwen/Qwen2.5-0.5B
family: qwen
template: plain
