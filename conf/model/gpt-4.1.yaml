id: openai:gpt-4.1
family: gpt
open_weights: false
