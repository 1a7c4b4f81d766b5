"""LAMB without `use_nvlamb`."""

from apex.optimizers import fused_lamb
from apex.optimizers._base import Params


class FusedLAMB(fused_lamb.FusedLAMB):
    """`apex.optimizers.FusedLAMB`, whose ratio is always 1 in groups without weight decay."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
    ) -> None:
        options = (amsgrad, adam_w_mode, grad_averaging, set_grad_none, max_grad_norm)
        super().__init__(params, lr, bias_correction, betas, eps, weight_decay, *options)
