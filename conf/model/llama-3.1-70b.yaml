id: meta-llama/Llama-3.1-70B
family: llama
template: plain
