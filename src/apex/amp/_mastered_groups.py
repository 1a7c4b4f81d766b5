"""Pickled FP16_Optimizers of format 1 name this class."""

from apex._mixed_precision.groups import MasteredGroups

__all__ = ["MasteredGroups"]
