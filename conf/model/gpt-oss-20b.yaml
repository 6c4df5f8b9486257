id: openai/gpt-oss-20b
family: gpt-oss
