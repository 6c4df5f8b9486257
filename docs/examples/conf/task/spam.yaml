name: spam
path: docs/examples/mails.csv
system: You sort mail. Respond only with 'yes' or 'no'.
template: |-
  Mail:
  {body}

  Is this spam?
labels: ["yes", "no"]
answer: spam
