id: openai:gpt-4.1
family: gpt
open_weights: false
notice: >-
  OpenAI's shutdown date for this model is 2027-01-14. The paper's scores of it are
  published:gpt-4-1. For a live model, use gpt-5.2, which lists log-probabilities, or gpt-6.2-sol,
  which is sampled.
