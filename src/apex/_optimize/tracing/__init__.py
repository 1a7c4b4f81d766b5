"""Turns a call into a graph of tensor operations, with all that the graph assumes, or refuses to."""
