"""NovoGrad."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor.upload import upload
from apex._ops.updates.moments import Moments
from apex._ops.updates.novograd import UNSET, check_norm_type, novograd
from apex.optimizers._base import FusedOptimizer, Params, Step
from apex.optimizers._batches import Batch, Rows
from apex.optimizers._options import Group, check_options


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
        # For each group and each of its two vectors: the indices, in the group, of the parameters that it describes.
        self._owners: dict[int, list[list[int]]] = {}
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        options = {"grad_averaging": grad_averaging, "norm_type": norm_type, "init_zero": init_zero}
        super().__init__(params, {**defaults, "weight_decay": weight_decay, **options})

    def _labels(self, rows: Rows) -> Sequence[Hashable] | None:
        """Which of the two vectors holds each parameter's norm."""
        check_norm_type(rows.group["norm_type"])
        labels = [int(p.dtype != torch.float16) for p in rows.params]
        return None if all(labels) else labels

    def _update(self, step: Step) -> None:
        self._count_step(step.skip)
        indices = {id(group): index for index, group in enumerate(self.param_groups)}
        for index in range(len(self.param_groups)):
            self._arrange_norms(index)
        for batch in step.batches:
            self._update_batch(batch, self._owners[indices[id(batch.group)]], step)

    def _update_batch(self, batch: Batch, owners: list[list[int]], step: Step) -> None:
        group, kind = batch.group, 1 if batch.label is None else batch.label
        running = vector = group["exp_avg_sq"][kind]
        if len(batch.params) != len(vector):
            slot_of = {id(group["params"][owner]): slot for slot, owner in enumerate(owners[kind])}
            slots = upload((slot_of[id(p)] for p in batch.params), vector.device)
            running = vector.index_select(0, slots)
        moments = Moments.of(group["betas"], group["step"], group["bias_correction"], group["grad_averaging"])
        options = (group["lr"], group["eps"], group["weight_decay"], self.moment_mode == 0, group["norm_type"])
        novograd(batch.lists, running, moments, *options, step.factor, step.skip)
        if running is not vector:
            vector.index_copy_(0, slots, running)

    def _arrange_norms(self, index: int) -> None:
        """Rebuild a group's vectors if parameters have gained state, or changed dtype or device."""
        group = self.param_groups[index]
        owners, device = _owners_of(group["params"], self.state), self._device_of(group)
        vectors = group.get("exp_avg_sq") or []
        if owners == self._owners.get(index) and vectors and vectors[1].device == device:
            return
        known: dict[int, Tensor] = {}
        for old, vector in zip(self._owners.get(index, owners), vectors):
            known.update(zip(old, vector.to(device, torch.float32).split(1)))
        start = torch.full((1,), 0.0 if group["init_zero"] else UNSET, dtype=torch.float32, device=device)
        group["exp_avg_sq"] = [torch.cat([start[:0], *(known.get(i, start) for i in part)]) for part in owners]
        self._owners[index] = owners

    def _read_group(self, group: Group, states: dict[Tensor, dict[str, Any]]) -> None:
        super()._read_group(group, states)
        sizes = [len(vector) for vector in group.get("exp_avg_sq") or ()]
        halves, count = sum(p.dtype == torch.float16 for p in states if states[p]), sum(map(bool, states.values()))
        # With both kinds, only the parameters' dtypes say whose norm is whose.
        if sum(sizes) != count or (sizes and all(sizes) and sizes[0] != halves):
            raise ValueError(
                f"the checkpoint has {sizes} running norms for float16 and other parameters, but the group has "
                f"{[halves, count - halves]} such parameters with state."
            )

    def _finish_loading(self) -> None:
        super()._finish_loading()
        self._owners = {}
        for index, group in enumerate(self.param_groups):
            if vectors := group.get("exp_avg_sq"):
                owners = _owners_of(group["params"], self.state)
                if not all(map(len, vectors)):
                    owners = [sorted(operator.add(*owners)) if len(vector) else [] for vector in vectors]
                self._owners[index] = owners
                self._arrange_norms(index)


def _owners_of(params: list[Tensor], state: Any) -> list[list[int]]:
    owners: list[list[int]] = [[], []]
    for index, p in enumerate(params):
        if state.get(p):
            owners[p.dtype != torch.float16].append(index)
    return owners
