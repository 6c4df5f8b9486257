id: openai:gpt-4o
family: gpt
open_weights: false
