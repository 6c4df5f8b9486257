id: openai:gpt-6.1-terra
family: gpt
open_weights: false
api:
  readout: sample # It is not known to give log-probabilities.
