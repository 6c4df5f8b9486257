candidates:
  - Does the premise prove the hypothesis? Answer entailment, neutral or contradiction.
  - |-
    Be sceptical: most hypotheses are not supported.
    Answer with one word: entailment, neutral or contradiction.
best:
  SmolLM2-135M-Instruct: Reply entailment, neutral or contradiction, and nothing else.
  SmolLM2-360M-Instruct: Check each name and number, then say entailment, neutral or contradiction.
