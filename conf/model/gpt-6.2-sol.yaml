id: openai:gpt-6.2-sol
family: gpt
open_weights: false
api:
  readout: sample # It is not known to give log-probabilities.
