id: gemini:gemini-2.5-flash-lite
family: gemini
open_weights: false
api:
  vertex: true # The Developer API is reported to refuse log-probabilities for this model.
