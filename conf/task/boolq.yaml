# BoolQ (Clark et al. 2019), with the paper's own prompt.
name: boolq
dataset: google/boolq
split: validation
system: >-
  You are a general-purpose binary question-answering machine. You will be shown a passage
  (marked 'Context'), followed by a true/false question (marked 'Question') about that passage.
  Answer the question on the basis of the context, and respond only with 'true' or 'false'.
template: "Context:\n{passage}.\n\nQuestion:\n{question}."
labels: ["true", "false"]
label_rule: paper
answer: answer
