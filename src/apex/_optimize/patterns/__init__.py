"""Finds what `apex.nn` computes in a traced graph, and puts it in its place: one file a pattern."""
