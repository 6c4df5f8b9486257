id: openai/gpt-oss-120b
family: gpt-oss
