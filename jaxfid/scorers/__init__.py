"""Every source of label log-probabilities: open weights, an API, or a function."""
