# Claude gives no log-probabilities, so its replies are sampled.
id: anthropic:claude-fable-5-2
family: claude
open_weights: false
