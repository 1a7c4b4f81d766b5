"""A linear head with its softmax, a chunk of logits at a time: cross entropy, log-probabilities and entropy."""
