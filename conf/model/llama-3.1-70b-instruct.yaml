id: meta-llama/Llama-3.1-70B-Instruct
family: llama
