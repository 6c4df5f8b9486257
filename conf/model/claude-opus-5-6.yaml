# Claude gives no log-probabilities, so its replies are sampled.
id: anthropic:claude-opus-5-6
family: claude
open_weights: false
