"""Flattening lists of tensors."""

from apex._distributed.flat import flatten, unflatten

__all__ = ["flatten", "unflatten"]
