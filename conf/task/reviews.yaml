# The default run: forty short reviews that ship with jaxfid, model-written and model-labelled.
# Small models lean to one label under most wordings. This one was chosen on forty other reviews.
name: reviews
system: You are a sentiment classifier.
template: "Answer with one word, Positive or Negative.\n\nReview: {text}\n\nOverall sentiment:"
labels: ["positive", "negative"]
answer: sentiment
