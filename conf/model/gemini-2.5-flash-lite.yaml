id: gemini:gemini-2.5-flash-lite
family: gemini
open_weights: false
notice: >-
  Vertex is reported to have closed this model to new projects, and to end it on 2027-01-28. The
  paper's scores of it are published:gemini-2-5-flash-lite-vertex. For a live model, use
  gemini-3.5-flash-lite, which is sampled.
api:
  vertex: true # The Developer API is reported to refuse log-probabilities for this model.
