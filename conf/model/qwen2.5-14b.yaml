id: Qwen/Qwen2.5-14B
family: qwen
template: plain
