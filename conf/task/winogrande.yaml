# WinoGrande (Sakaguchi et al. 2019).
name: winogrande
dataset: allenai/winogrande
subset: winogrande_xl
split: validation
system: >-
  You fill in blanks. You will be shown a sentence (marked 'Sentence') with a blank written as
  '_'. Two candidates follow (marked 'Option 1' and 'Option 2'). Decide which of them belongs in
  the blank. Respond only with '1' or '2'.
template: "Sentence:\n{sentence}\n\nOption 1: {option1}\nOption 2: {option2}"
labels: ["1", "2"]
variants: false
label_rule: paper
answer: answer
