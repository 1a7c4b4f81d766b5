"""Adam as it was in 2019."""

from typing import Any

from apex._mixed_precision.context import PLAIN, StepContext
from apex.optimizers._adam_2019 import Adam2019
from apex.optimizers._base import Closure, FusedOptimizer, Params
from apex.optimizers._interface_2019 import given_to, with_scale
from apex.optimizers._options import check_options


class FusedAdam(FusedOptimizer):
    """Adam whose bias correction scales the whole step, decay included, and leaves eps alone.

        g ← g / scale, then clipped so that each group's norm is at most max_grad_norm (if that is above 0)
        m ← β1·m + (1 − β1)·g,   v ← β2·v + (1 − β2)·g²,   c = 1 − β^step, with a count for each parameter
        p ← p − lr·(√c2/c1)·(m/D + weight_decay·p),   D = √(v + eps) if eps_inside_sqrt, else √v + eps

    `use_mt` and `amp_scale_adjustment` have no effect.
    """

    eps_inside_sqrt = False
    _state_names = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
    ) -> None:
        check_options({"amsgrad": amsgrad})
        self.eps_inside_sqrt = eps_inside_sqrt
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, {**defaults, "weight_decay": weight_decay, "max_grad_norm": max_grad_norm})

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
        """`grads` stand in for `.grad`, and `output_params` receive the rounded weights: a list, or one per group.

        `grad_norms` has the norm of each group's still scaled gradients; one that is missing is computed.
        """
        return self._step(
            closure, with_scale(context, scale), None, given_to(self, grads, output_params), Adam2019(self, grad_norms)
        )
