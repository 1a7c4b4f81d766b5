"""Stochastic gradient descent with momentum."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch.optim.optimizer import required

from apex._ops.multi_tensor import Scalar
from apex._ops.updates.sgd import sgd
from apex.optimizers._base import FusedOptimizer, Params
from apex.optimizers._batches import Rows
from apex.optimizers._options import Group
from apex.optimizers._step import Step


class FusedSGD(FusedOptimizer):
    """SGD with momentum, as in `torch.optim.SGD` (Sutskever et al., 2013).

        d = g + weight_decay·p,   b ← momentum·b + (1 − dampening)·d   (b ← d at a parameter's first step)
        p ← p − lr·(d + momentum·b if nesterov, else b)

    With `wd_after_momentum`, weight_decay·p joins the update instead of d. Gradients are divided by the attribute
    `most_recent_scale`, which returns to 1 after each step. `materialize_master_grads` is a hint without effect.

    >>> import torch
    >>> weight = torch.nn.Parameter(torch.ones(1))
    >>> weight.grad = torch.tensor([2.0])
    >>> FusedSGD([weight], lr=0.25, momentum=0.9).step()
    >>> weight.item()
    0.5
    """

    def __init__(
        self,
        params: Params,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(f"nesterov needs momentum above 0 and no dampening, not {momentum} and {dampening}.")
        self.wd_after_momentum, self.set_grad_none = wd_after_momentum, set_grad_none
        self.materialize_master_grads = materialize_master_grads
        self.most_recent_scale, self.scale_set_by_backward = 1.0, False
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening}
        super().__init__(params, {**defaults, "weight_decay": weight_decay, "nesterov": nesterov})

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super()._step(*args, **kwargs)
        self.most_recent_scale, self.scale_set_by_backward = 1.0, False
        return loss

    def _names_in(self, group: Group) -> Sequence[str | None]:
        return ["momentum_buffer" if group["momentum"] else None]

    def _labels(self, rows: Rows) -> Sequence[Hashable] | None:
        """Marks first steps. Without dampening, a buffer of zeros gives the same."""
        return rows.is_new if rows.group["dampening"] and rows.group["momentum"] else None

    def _update(self, step: Step) -> None:
        add_updates(step, step.factor / self.most_recent_scale, self.wd_after_momentum)


def add_updates(step: Step, scale: Scalar, wd_after_momentum: bool) -> None:
    """Add SGD's passes to a step's plan, with the gradients multiplied by `scale`."""
    # The host must know if a first step happened.
    if step.skip is not None and any(batch.label for batch in step.batches) and step.skip.item():
        step.plan.cancel()
        return
    for batch in step.batches:
        group, signed = batch.group, -scale if batch.group.get("maximize") else scale
        options = (group["lr"], group["momentum"], group["dampening"], group["weight_decay"], group["nesterov"])
        sgd(batch.lists, *options, wd_after_momentum, bool(batch.label), signed, step.skip, step.plan)
