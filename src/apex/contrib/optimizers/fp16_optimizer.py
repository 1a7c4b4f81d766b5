"""The FP16_Optimizer that goes with contrib's `FusedAdam` and `FusedSGD`."""

from typing import Any

from torch import Tensor

from apex._mixed_precision.groups import MasteredGroups
from apex._mixed_precision.masters import Masters
from apex._ops.multi_tensor import Scalar
from apex.optimizers._fused_wrapper import FusedWrapper


class _AllMastered(MasteredGroups):
    def _lacking_masters(self, params: list[Tensor]) -> list[Tensor]:
        return params


class FP16_Optimizer(FusedWrapper):
    """Wraps an optimizer of a 16-bit model, giving every parameter a float32 master, and scales the loss.

    Call `optimizer.backward(loss)` instead of `loss.backward()`. A step whose gradients are not finite is skipped,
    under a static scale too. Each group is clipped to its own `max_grad_norm`, if that is above 0. A dynamic scale
    starts at 65536, halves at an overflow down to 1, and doubles after every 1000 clean steps.
    """

    _is_flat = False

    @property
    def fp32_groups(self) -> list[list[Tensor]]:
        """The masters of each group."""
        return [list(group["params"]) for group in self.param_groups]

    def _make_groups(self, fp16_groups: list[list[Tensor]], masters: Masters) -> MasteredGroups:
        groups = _AllMastered(self._inner, use_masters=True)
        groups.take_over(masters)
        return groups

    def _gradients_of(self, params: list[Tensor]) -> list[Any]:
        return [p.grad for p in params]

    def _step_inner(self, grads: list[list[Any]], overflow: Tensor, scale: Scalar, norms: list[Tensor]) -> None:
        self._update_masters(grads, lambda: self.fp16_groups, overflow, scale, norms, self._groups.masters)
