"""Finds what an optimizer keeps for each parameter of a model: masters, and state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from apex._distributed.flat import flat_views
from apex._mixed_precision.masters import Masters
from apex.contrib.optimizers._sharded.optimizer import ShardedOptimizer
from apex.contrib.sparsity._sharded_state import whole_state
from apex.optimizers._base import FusedOptimizer


class OptimizerView:
    """Takes any object with a `step`, or None. Masters are found anew each time, since amp may come later."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._first_groups = [list(group["params"]) for group in self._groups()]
        self._first = {p for params in self._first_groups for p in params}
        self.sharded = next((layer for layer in self._layers() if isinstance(layer, ShardedOptimizer)), None)

    def masters(self) -> dict[Tensor, Tensor]:
        """For each parameter that has one, the tensor that the optimizer updates in its place."""
        found: dict[Tensor, Tensor] = {}
        # A wrapper that was put around the optimizer later cannot be seen, but the parameters that it replaced can.
        for before, group in zip(self._first_groups, self._groups()):
            now = group["params"]
            if len(now) == len(before):
                replaced = [(p, q) for p, q in zip(before, now) if q is not p and q not in self._first]
                found.update((p, q) for p, q in replaced if _may_replace(q) and q.shape == p.shape)
            if len(now) == 1 and before and now[0] not in self._first and _is_flat_copy(now[0], before):
                found.update(zip(before, flat_views(now[0], before)))
        for layer in self._layers():
            for value in _attributes(layer):
                if isinstance(masters := getattr(value, "__dict__", {}).get("masters"), Masters):
                    found.update(zip(masters.models, masters.masters))
            if isinstance(layer, FusedOptimizer):
                found.update(zip((own := layer._own_masters()).models, own.masters))
        return found

    def misses(self, weights: list[Tensor]) -> bool:
        """Whether the optimizer is known to update none of these."""
        updated = {*(p for group in self._groups() for p in group["params"]), *self.masters()}
        return bool(updated and weights) and updated.isdisjoint(weights)

    @contextlib.contextmanager
    def editing(self) -> Iterator["Holdings"]:
        """What the optimizer holds, to be changed in place. With a sharded optimizer, all ranks must enter."""
        holdings = Holdings()
        if self.sharded is not None:
            with whole_state(self.sharded) as wholes:
                for p, state in wholes.items():
                    holdings.add(p, state.get("param"), {name: v for name, v in state.items() if name != "param"})
                yield holdings
            return
        masters = self.masters()
        states = {p: state for layer in self._layers() for p, state in getattr(layer, "state", {}).items()}
        states = {p: state for p, state in states.items() if isinstance(p, Tensor)}
        flat = {_address(p): p for p in states if p.dim() == 1 and _may_replace(p)}
        for p in {*masters, *states}:
            master = masters.get(p)
            state = states.get(p) or states.get(master) or {}
            if master is not None and master not in states and (whole := flat.get(_address(master))) is not None:
                start = master.storage_offset() - whole.storage_offset()
                state = {name: _slice_of(value, whole, start, p) for name, value in states[whole].items()}
            holdings.add(p, master, state)
        yield holdings

    def _groups(self) -> list[dict[str, Any]]:
        return getattr(self.optimizer, "param_groups", [])

    def _layers(self) -> list[Any]:
        """The optimizer and those that it wraps."""
        layers = [self.optimizer]
        for layer in layers:
            layers += [v for v in _attributes(layer) if isinstance(v, torch.optim.Optimizer) and v not in layers]
        return layers


class Holdings:
    """An optimizer's masters and state by the model's parameters, as tensors that can be changed in place."""

    def __init__(self) -> None:
        self.masters: dict[Tensor, Tensor] = {}
        self.state: dict[Tensor, list[Tensor]] = {}  # of the parameter's rank, and its size or 1 along each axis
        self.unaligned: str | None = None  # the name of some state whose layout is unknown

    def add(self, parameter: Tensor, master: Tensor | None, state: Any) -> None:
        if master is not None:
            self.masters[parameter] = master
        aligned = self.state[parameter] = []
        for name, value in state.items() if isinstance(state, dict) else [("state", state)]:
            is_scalar = isinstance(value, (int, float, str, type(None))) or (
                torch.is_tensor(value) and value.numel() == 1
            )
            if is_scalar or value is master:
                continue
            is_aligned = isinstance(value, Tensor) and not value.is_sparse and value.dim() == parameter.dim()
            if is_aligned and all(size in (1, own) for size, own in zip(value.shape, parameter.shape)):
                aligned.append(value)
            else:
                self.unaligned = name


def _attributes(layer: Any) -> Any:
    return getattr(layer, "__dict__", {}).values()


def _may_replace(tensor: Tensor) -> bool:
    """Masters are float32."""
    return tensor.dtype == torch.float32 and type(tensor) in (Tensor, torch.nn.Parameter)


def _is_flat_copy(flat: Tensor, params: list[Tensor]) -> bool:
    return _may_replace(flat) and flat.shape == (sum(p.numel() for p in params),)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _slice_of(value: Any, whole: Tensor, start: int, parameter: Tensor) -> Any:
    if not isinstance(value, Tensor) or value.shape != whole.shape:
        return value
    return value[start : start + parameter.numel()].view(parameter.shape)
