# Claude gives no log-probabilities, so its replies are sampled.
id: anthropic:claude-sonnet-5-6
family: claude
open_weights: false
