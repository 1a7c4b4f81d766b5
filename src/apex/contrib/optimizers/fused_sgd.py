"""SGD with the `step` of 2019."""

from typing import Any

from torch.optim.optimizer import required

from apex._mixed_precision.context import PLAIN, StepContext
from apex.optimizers import fused_sgd
from apex.optimizers._base import Closure, Params
from apex.optimizers._interface_2019 import given_to, with_scale


class FusedSGD(fused_sgd.FusedSGD):
    """`apex.optimizers.FusedSGD`, whose `step` takes scaled gradients and writes copies of the weights."""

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
    ) -> None:
        options = (momentum, dampening, weight_decay, nesterov, wd_after_momentum, materialize_master_grads)
        super().__init__(params, lr, *options, set_grad_none=True)

    def step(
        self,
        closure: Closure = None,
        grads: Any = None,
        output_params: Any = None,
        scale: Any = 1.0,
        grad_norms: Any = None,
        *,
        context: StepContext = PLAIN,
    ) -> Any:
        """The arguments are those of `apex.contrib.optimizers.FusedAdam.step`; `grad_norms` is ignored."""
        return self._step(closure, with_scale(context, scale), None, given_to(self, grads, output_params))
