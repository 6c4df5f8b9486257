# The default run: forty short reviews that ship with jaxfid, model-written and model-labelled.
# Small models lean to one label under most wordings; this one keeps both SmolLM2 models even.
name: reviews
system: You are a sentiment classifier.
template: "Answer with one word, Positive or Negative.\n\nReview: {text}\n\nOverall sentiment:"
labels: ["positive", "negative"]
answer: sentiment
