"""Pickled optimizers of format 1 name this class."""

from apex._mixed_precision.masters import Masters as MasterWeights

__all__ = ["MasterWeights"]
