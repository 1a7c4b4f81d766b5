"""Stochastic gradient descent with momentum."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch.optim.optimizer import required

from apex._ops.updates.sgd import sgd
from apex.optimizers._base import Closure, FusedOptimizer, Params, Step
from apex.optimizers._batches import Rows
from apex.optimizers._options import Group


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

    def step(self, closure: Closure = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returns."""
        return self._scaled_step(closure)

    def _scaled_step(self, closure: Closure, grads: Any = None, output_params: Any = None, scale: Any = 1.0) -> Any:
        def update(step: Step) -> None:
            self._update(step._replace(scale=step.factor / (scale * self.most_recent_scale)))

        loss = self._step(closure, None, grads, output_params, update)
        self.most_recent_scale, self.scale_set_by_backward = 1.0, False
        return loss

    def _names_in(self, group: Group) -> Sequence[str | None]:
        return ["momentum_buffer" if group["momentum"] else None]

    def _labels(self, rows: Rows) -> Sequence[Hashable] | None:
        """Marks first steps. Without dampening, a buffer of zeros gives the same."""
        return rows.is_new if rows.group["dampening"] and rows.group["momentum"] else None

    def _update(self, step: Step) -> None:
        starting = [p for batch in step.batches if batch.label for p in batch.params]
        if starting and step.skip is not None and step.skip.item():  # the host must know if a first step happened
            for p in starting:
                del self.state[p]["momentum_buffer"]
            return
        for batch in step.batches:
            group = batch.group
            options = (group["lr"], group["momentum"], group["dampening"], group["weight_decay"], group["nesterov"])
            sgd(batch.lists, *options, self.wd_after_momentum, bool(batch.label), step.factor, step.skip)
