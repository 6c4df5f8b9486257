# Newer GPT models are reported to give log-probabilities only with these settings.
id: openai:gpt-5.2
family: gpt
open_weights: false
api:
  top_k: 5
  max_tokens: 8
  extra:
    reasoning_effort: none
