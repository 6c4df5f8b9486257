id: openai:gpt-4o
family: gpt
open_weights: false
notice: >-
  OpenAI's shutdown date for this model is 2027-01-14; Azure is reported to keep it until
  2027-04-14, as azure:DEPLOYMENT. The paper's scores of it are published:gpt-4o. For a live model,
  use gpt-5.2, which lists log-probabilities, or gpt-6.2-sol, which is sampled.
