"""One launch over a table of tensors, the rules that it applies, and the loss scale's update."""
