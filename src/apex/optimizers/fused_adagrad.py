"""Adagrad."""

from apex._ops.updates.adagrad import adagrad
from apex.optimizers._base import FusedOptimizer, Params
from apex.optimizers._step import Step


class FusedAdagrad(FusedOptimizer):
    """Adagrad (Duchi et al., 2011).

        g ← g + weight_decay·p,   sum ← sum + g²,   p ← p − lr·g / (√sum + eps)

    With `adagrad_w_mode`, weight_decay·p joins the update instead of g.

    >>> import torch
    >>> weight = torch.nn.Parameter(torch.ones(1))
    >>> weight.grad = torch.tensor([2.0])
    >>> FusedAdagrad([weight], lr=0.25).step()
    >>> round(weight.item(), 4)
    0.75
    """

    _state_names = ("sum",)

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        self.adagrad_w_mode, self.set_grad_none = int(bool(adagrad_w_mode)), set_grad_none
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})

    def _update(self, step: Step) -> None:
        for batch in step.batches:
            options = (batch.group["lr"], batch.group["eps"], batch.group["weight_decay"], bool(self.adagrad_w_mode))
            adagrad(batch.lists, *options, step.factor, step.skip, step.plan)
