# The default run: forty short reviews that ship with jaxfid, model-written and model-labelled.
name: reviews
system: You classify reviews. Respond only with 'positive' or 'negative'.
template: "Review:\n{text}\n\nIs this review positive or negative?"
labels: ["positive", "negative"]
answer: sentiment
