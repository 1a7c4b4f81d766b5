"""Specialised layers, losses and optimizers."""
