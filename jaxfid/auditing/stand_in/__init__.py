"""A stand-in for the target, fitted to an audit: it explains new prompts with no ablations."""
