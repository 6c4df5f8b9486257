# Adversarial NLI (Nie et al. 2020), round 1. The log-odds contrast the first two labels.
name: anli_r1
dataset: facebook/anli
split: test_r1
system: >-
  You judge how two texts are related. You will be shown a passage (marked 'Premise'), followed
  by a statement (marked 'Hypothesis'). Decide whether the premise entails the hypothesis,
  contradicts it, or does neither. Respond only with 'entailment', 'neutral' or 'contradiction'.
template: "Premise:\n{premise}\n\nHypothesis:\n{hypothesis}"
labels: ["entailment", "contradiction", "neutral"]
stems: ["ent", "contr", "neutral"]
readout: first_two
label_rule: paper
answer: label
answer_values: ["0", "2", "1"]
