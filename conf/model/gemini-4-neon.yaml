id: gemini:gemini-4-neon
family: gemini
open_weights: false
api:
  readout: sample # It is not known to give log-probabilities.
