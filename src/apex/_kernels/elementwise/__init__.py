"""Single passes over a tensor, which share no engine."""
