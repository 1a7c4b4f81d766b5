"""The interface of 2019: a `step` that is handed its gradients and outputs."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from apex._mixed_precision.context import StepContext
from apex._mixed_precision.scaler import inverse_of
from apex.optimizers._options import Group

Given = tuple[list[Any], list[Any]]  # for each group, a list or None: its gradients, and its outputs


def given_to(optimizer: Any, grads: Any, output_params: Any) -> Given:
    groups = optimizer.param_groups
    return _per_group("grads", grads, groups), _per_group("output_params", output_params, groups)


def with_scale(context: StepContext, scale: Any) -> StepContext:
    return context.scaled(None if scale is None else inverse_of(scale))


def _per_group(name: str, tensors: Iterable[Any] | None, groups: list[Group]) -> list[Any]:
    """`grads` or `output_params`, which is None, flat or nested, as one list (or None) for each group."""
    if tensors is None:
        return [None] * len(groups)
    items = list(tensors)
    is_nested = any(item is not None and not isinstance(item, Tensor) for item in items)
    lists = [None if item is None else list(item) for item in items] if is_nested else [items]
    sizes = [len(group["params"]) for group in groups]
    if len(lists) != len(groups) or any(given is not None and len(given) != n for given, n in zip(lists, sizes)):
        found = [None if given is None else len(given) for given in lists]
        raise ValueError(f"{name} has lists of lengths {found}, but the parameter groups have {sizes}.")
    return lists
