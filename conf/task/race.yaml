# RACE (Lai et al. 2017). A prediction is the vector of all pairwise log-odds.
name: race
dataset: ehovy/race
subset: all
system: >-
  You answer reading comprehension questions. You will be shown a passage (marked 'Article'),
  followed by a question about it and four options. Choose the best option, and respond only
  with 'A', 'B', 'C' or 'D'.
template: |-
  Article:
  {article}

  Question:
  {question}

  A) {options.0}
  B) {options.1}
  C) {options.2}
  D) {options.3}
labels: ["A", "B", "C", "D"]
label_rule: paper
answer: answer
