"""The optimizers' update rules, on the multi-tensor engine.

Each takes `TensorLists` of gradients g, weights p, the state, and copies that receive the rounded weights (or None).
Gradients are first multiplied by `scale`. If `skip` is non-zero, nothing changes. With a `plan`, the
writes wait for it to run.
"""
