id: openai:gpt-6.3-astra
family: gpt
open_weights: false
api:
  readout: sample # It is not known to give log-probabilities.
