"""Layer-wise adaptive rate control."""

import warnings
from collections.abc import Callable
from typing import Any

from apex._ops.clipping import larc, larc_norms
from apex._ops.multi_tensor import AT_ONCE, TensorLists
from apex._ops.multi_tensor.shards import gradients_of
from apex._optimizer_wrapper import OptimizerWrapper


class LARC(OptimizerWrapper):
    """Wraps an optimizer, and gives each tensor a rate in proportion to its size (You et al., 2017).

        q = trust_coefficient·‖p‖ / (‖g‖ + weight_decay·‖p‖ + eps),   with `clip`: q ← min(q / lr, 1)
        g ← q·(g + weight_decay·p)

    The inner step then runs without weight decay. A gradient stays as it is if ‖p‖ or ‖g‖ is 0.
    """

    _inner_name = "optim"

    def __init__(self, optimizer: Any, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8) -> None:
        if getattr(optimizer, "_reduces_gradients", False):
            warnings.warn(
                f"LARC adapts .grad, where {type(optimizer).__name__} leaves nothing, or only this rank's gradient. "
                "Use an optimizer that is not sharded, with DistributedDataParallel.",
                stacklevel=2,
            )
        super().__init__(optimizer)
        self.trust_coefficient, self.clip, self.eps = trust_coefficient, clip, eps

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Rewrite the gradients in place, after each call of `closure` if there is one, and take the inner step."""
        decays = [group.get("weight_decay", 0) for group in self.param_groups]

        def evaluate_and_adapt() -> Any:
            loss = None if closure is None else closure()
            self._adapt(decays)
            return loss

        decayed = [(group, decay) for group, decay in zip(self.param_groups, decays) if "weight_decay" in group]
        try:
            for group, _ in decayed:
                group["weight_decay"] = 0
            if closure is not None:
                return self._inner.step(evaluate_and_adapt)
            self._adapt(decays)
            return self._inner.step()
        finally:
            for group, decay in decayed:
                group["weight_decay"] = decay

    def _adapt(self, decays: list[float]) -> None:
        active = [[p for p in group["params"] if p.grad is not None] for group in self.param_groups]
        checked = [TensorLists([gradients_of(params), params]) for params in active]
        for lists, group, decay in zip(checked, self.param_groups, decays):
            larc(lists, larc_norms(lists), (group["lr"], decay, self.trust_coefficient, self.eps, self.clip), AT_ONCE)
