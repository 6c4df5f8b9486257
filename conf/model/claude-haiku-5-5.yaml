# Claude gives no log-probabilities, so its replies are sampled.
id: anthropic:claude-haiku-5-5
family: claude
open_weights: false
