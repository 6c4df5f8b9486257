id: Qwen/Qwen2.5-7B
family: qwen
template: plain
