"""NovoGrad."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision.masters import are_same
from apex._ops.updates.moments import Moments
from apex._ops.updates.novograd import UNSET, check_norm_type, novograd
from apex._runtime.upload import upload
from apex.optimizers._base import FusedOptimizer, Params
from apex.optimizers._batches import Batch, Rows, states_of
from apex.optimizers._options import Group, check_options
from apex.optimizers._step import Step

Owners = list[list[Tensor]]  # for each of a group's two vectors, the parameters whose norms it holds


class FusedNovoGrad(FusedOptimizer):
    """NovoGrad (Ginsburg et al., 2019): momentum, divided for each tensor by a running norm n of its gradient.

        n ← √(β2·n² + (1 − β2)·‖g‖²),   D = n/√c2 + eps,   c = 1 − β^step
        m ← β1·m + (1 − β1)·g,   p ← p − lr·(m/c1/D + weight_decay·p)

    With `norm_type` 0, n ← β2·n + (1 − β2)·max|g|. n starts at the first norm, or at 0 with `init_zero`. With
    `reg_inside_moment`, g/D + weight_decay·p enters m and p moves by lr·m/c1.

    `group["exp_avg_sq"]` holds n for the parameters that have state: a vector for the float16 ones, one for the rest.

    >>> weight = torch.nn.Parameter(torch.ones(1))
    >>> weight.grad = torch.tensor([2.0])
    >>> FusedNovoGrad([weight], lr=0.25, bias_correction=False, grad_averaging=False).step()
    >>> round(weight.item(), 4)
    0.75
    """

    _state_names = ("exp_avg",)

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        check_options({"amsgrad": amsgrad})
        check_norm_type(norm_type)
        self.moment_mode, self.set_grad_none = int(not reg_inside_moment), set_grad_none
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        options = {"grad_averaging": grad_averaging, "norm_type": norm_type, "init_zero": init_zero}
        super().__init__(params, {**defaults, "weight_decay": weight_decay, **options})

    def _labels(self, rows: Rows) -> Sequence[Hashable] | None:
        """Which of the two vectors holds each parameter's norm."""
        check_norm_type(rows.group["norm_type"])
        labels = [int(p.dtype != torch.float16) for p in rows.params]
        return None if all(labels) else labels

    def _update(self, step: Step) -> None:
        counts = self._count_step(step)
        by_group = {number: list(its) for number, its in itertools.groupby(step.batches, lambda batch: batch.number)}
        for number in range(len(self.param_groups)):
            batches = by_group.get(number, [])
            owners, vectors = self._arranged(number, [p for batch in batches for p in batch.params])
            step.plan.then(self._keep, number, owners, vectors)
            for batch in batches:
                kind = 1 if batch.label is None else batch.label
                self._update_batch(batch, owners[kind], vectors[kind], counts[number], step)

    def _update_batch(self, batch: Batch, owners: list[Tensor], vector: Tensor, count: Any, step: Step) -> None:
        group, running = batch.group, vector
        if len(batch.params) != len(vector):
            slot_of = {id(p): slot for slot, p in enumerate(owners)}
            slots = upload((slot_of[id(p)] for p in batch.params), vector.device)
            running = vector.index_select(0, slots)
        moments = Moments.of(group["betas"], count, group["bias_correction"], group["grad_averaging"])
        options = (group["lr"], group["eps"], group["weight_decay"], self.moment_mode == 0, group["norm_type"])
        novograd(batch.lists, running, moments, *options, step.factor, step.skip, plan=step.plan)
        if running is not vector:
            step.plan.then(vector.index_copy_, 0, slots, running)

    def _arranged(self, number: int, active: list[Tensor]) -> tuple[Owners, list[Tensor]]:
        """The owners of a group's norms once the `active` parameters have state, and vectors that fit them."""
        group = self.param_groups[number]
        vectors, device = group.get("exp_avg_sq") or [], self._device_of(group)
        states = states_of(self.state, group["params"])
        stateful = list(itertools.compress(group["params"], states))
        # Their states tell the last owners apart even after one has been removed, or replaced by a master.
        known_vectors, last = self._caches.tables.get(("owners", number), ((), None))
        if last is None or not are_same(known_vectors, vectors):
            last = [[self.state[p] for p in part] for part in _owners_by_sizes(stateful, vectors)]
        if len(stateful) < len(states):
            stepped = {*map(id, stateful), *map(id, active)}
            stateful = [p for p in group["params"] if id(p) in stepped]
        owners = _by_dtype(stateful)
        state_of = dict(zip(map(id, group["params"]), states))
        entries = [list(map(state_of.get, map(id, part))) for part in owners]
        if vectors and vectors[1].device == device and all(map(are_same, entries, last)):
            return owners, vectors
        norms: dict[int, Tensor] = {}
        for part, vector in zip(last, vectors):
            norms.update(zip(map(id, part), vector.to(device, torch.float32).split(1)))
        start = torch.full((1,), 0.0 if group["init_zero"] else UNSET, dtype=torch.float32, device=device)
        return owners, [torch.cat([start[:0], *(norms.get(id(entry), start) for entry in part)]) for part in entries]

    def _keep(self, number: int, owners: Owners, vectors: list[Tensor]) -> None:
        if vectors is not self.param_groups[number].get("exp_avg_sq") or ("owners", number) not in self._caches.tables:
            self.param_groups[number]["exp_avg_sq"] = vectors
            self._caches.tables["owners", number] = list(vectors), [[self.state[p] for p in part] for part in owners]

    def _finish_saving(self, saved: dict[str, Any]) -> None:
        super()._finish_saving(saved)
        for number, group in enumerate(saved["param_groups"]):
            if group.get("exp_avg_sq"):
                group["exp_avg_sq"] = self._arranged(number, [])[1]

    def _read_group(self, group: Group, states: dict[Tensor, dict[str, Any]]) -> None:
        super()._read_group(group, states)
        _owners_by_sizes(list(states), vectors := group.get("exp_avg_sq") or [])
        if states and not vectors:
            raise ValueError("the checkpoint has no running norms. It was written by another kind of optimizer.")
        if states:
            group["exp_avg_sq"] = [vector.to(next(iter(states)).device, torch.float32) for vector in vectors]


def _by_dtype(params: list[Tensor]) -> Owners:
    return [[p for p in params if p.dtype == torch.float16], [p for p in params if p.dtype != torch.float16]]


def _owners_by_sizes(stateful: list[Tensor], vectors: list[Tensor]) -> Owners:
    """With both kinds, only the parameters' dtypes say whose norm is whose."""
    sizes = list(map(len, vectors))
    owners = _by_dtype(stateful) if all(sizes) else [stateful if size else [] for size in sizes]
    if vectors and (sizes != list(map(len, owners)) or sum(sizes) != len(stateful)):
        raise ValueError(
            f"there are {sizes} running norms for float16 and other parameters, but the group has "
            f"{list(map(len, _by_dtype(stateful)))} such parameters with state."
        )
    return owners
