name: few_shot
path: docs/examples/mails.csv
system: Is the mail spam? Answer yes or no.
turns:
  - {role: user, content: "Mail: Claim your prize now!"}
  - {role: assistant, content: "yes"}
  - {role: user, content: "Mail: Lunch at noon?"}
  - {role: assistant, content: "no"}
template: "Mail: {body}"
labels: ["yes", "no"]
