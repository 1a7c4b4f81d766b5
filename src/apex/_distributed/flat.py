"""Flattening lists of tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex._runtime.precision import autocast_off
from apex._runtime.torch_private.shortcuts import flattened, unflattened


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """All elements in one vector, each tensor in row-major order. One contiguous tensor gives a view."""
    if not len(tensors):
        return torch.empty(0)
    with autocast_off(tensors[0]):
        return flattened(tensors)


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views into `flat`, with the shapes of `tensors`."""
    views = unflattened(flat, tensors)
    return [view if view.shape == like.shape else view.view(like.shape) for view, like in zip(views, tensors)]


def flat_views(flat: Tensor, params: Sequence[Tensor]) -> list[Tensor]:
    """`unflatten`, checked and outside autograd."""
    sizes = [p.numel() for p in params]
    if flat.numel() != sum(sizes):
        raise ValueError(f"a flat master has {flat.numel()} elements, but its parameters have {sum(sizes)}.")
    return [part.view(p.shape) for part, p in zip(flat.data.split(sizes), params)] if params else []
