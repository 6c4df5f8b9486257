id: gemini:gemini-3.8-flash
family: gemini
open_weights: false
api:
  readout: sample # It is not known to give log-probabilities.
