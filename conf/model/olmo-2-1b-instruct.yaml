id: allenai/OLMo-2-0425-1B-Instruct
family: olmo
