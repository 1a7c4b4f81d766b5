"""Computes masks and undoes them."""

from collections.abc import Callable

import torch
from torch import Tensor

from apex.contrib.sparsity._optimizer_view import Holdings
from apex.contrib.sparsity._selection import Pruned


def check_reversible(pruned: list[Pruned], action: str) -> None:
    for entry in pruned:
        if entry.stored is None and not entry.mask.all():
            raise AssertionError(
                f"cannot {action}: {entry.label} is pruned, and its pruned values were not kept. "
                "Pass allow_recompute_mask=True to init_model_for_pruning."
            )


@torch.no_grad()
def prune(pruned: list[Pruned], calculator: Callable[[Tensor], Tensor]) -> None:
    """If the calculator fails on any weight, every weight keeps its old mask."""
    sharers: dict[Tensor, list[Pruned]] = {}  # modules that share a weight must share its mask
    for entry in pruned:
        sharers.setdefault(entry.weight, []).append(entry)
    _add_stored_values(pruned)
    try:
        masks = [_checked(calculator(weight), entries[0]) for weight, entries in sharers.items()]
    except BaseException:
        for entry in pruned:
            _apply_mask(entry)
        raise
    for (weight, entries), mask in zip(sharers.items(), masks):
        for entry in entries:
            entry.mask.copy_(mask)
            if entry.stored is not None:
                entry.stored.copy_(weight.masked_fill(mask, 0))
            _apply_mask(entry)  # so a later sharer stores only zeros


@torch.no_grad()
def restore(pruned: list[Pruned]) -> None:
    """Put the stored values back, and fill the masks."""
    _add_stored_values(pruned)
    for entry in pruned:
        entry.mask.fill_(True)
        if entry.stored is not None:
            entry.stored.zero_()


@torch.no_grad()
def update_masters(holdings: Holdings) -> None:
    """Give masters the values in which the model now differs, or their next step would undo that."""
    for parameter, master in holdings.masters.items():
        if parameter.shape == master.shape:
            weight = parameter.to(master.device)
            master.copy_(torch.where((master.to(weight.dtype) == weight) & (weight != 0), master, weight))


def _apply_mask(entry: Pruned) -> None:
    entry.weight.copy_(entry.weight.masked_fill(~entry.mask, 0))  # PyTorch 2.8's DTensors have no masked_fill_


def _add_stored_values(pruned: list[Pruned]) -> None:
    for entry in pruned:
        if entry.stored is not None and not entry.mask.all():
            entry.weight.add_(entry.stored.to(entry.weight))


def _checked(mask: object, entry: Pruned) -> Tensor:
    if not isinstance(mask, Tensor) or mask.shape != entry.weight.shape:
        found = f"shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ValueError(f"mask_calculator returned {found} for {entry.label}, of shape {tuple(entry.weight.shape)}.")
    return mask.to(entry.weight.device, torch.bool)
