id: gemini:gemini-4-argon
family: gemini
open_weights: false
notice: >-
  Google is reported to have retired this model. For a live model, use gemini-4-carbon.
api:
  readout: sample # It is not known to give log-probabilities.
