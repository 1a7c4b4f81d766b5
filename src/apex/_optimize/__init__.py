"""Finds patterns in a model, and puts `apex.nn` in their place."""
