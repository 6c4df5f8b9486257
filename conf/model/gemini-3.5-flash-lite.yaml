id: gemini:gemini-3.5-flash-lite
family: gemini
open_weights: false
api:
  readout: sample # It is not known to give log-probabilities.
