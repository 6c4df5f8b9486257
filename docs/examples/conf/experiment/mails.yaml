# @package _global_
defaults:
  - override /task: custom

task:
  path: docs/examples/mails.csv
  system: You sort mail. Respond only with 'yes' or 'no'.
  template: "Mail: {body}\n\nIs this spam?"
  labels: ["yes", "no"]
  answer: spam
models: [smollm2-135m-instruct, smollm2-360m-instruct]
target: smollm2-360m-instruct
audit:
  bar: 0.5
  by: [channel]
