"""Layer-wise adaptive rate control."""

import warnings
from collections.abc import Callable
from typing import Any

from apex._mixed_precision.wrapping import OptimizerWrapper, before_step
from apex._ops.clipping import larc, larc_norms, undo_larc
from apex._ops.multi_tensor import Plan, TensorLists
from apex._ops.multi_tensor.shards import gradients_of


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
        elif getattr(optimizer, "_unscales_in_step", False):
            warnings.warn(
                "LARC adapts .grad, which this FP16_Optimizer's masters get only inside its step. "
                "Put LARC inside: FP16_Optimizer(LARC(optimizer)).",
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
        adapted = self._adapt(decays) if closure is None else []
        try:
            for group, _ in decayed:
                group["weight_decay"] = 0
            return self._inner.step() if closure is None else self._inner.step(evaluate_and_adapt)
        except Exception:
            for arguments in adapted:  # so that the step can be tried again
                undo_larc(*arguments)
            raise
        finally:
            for group, decay in decayed:
                group["weight_decay"] = decay

    def _adapt(self, decays: list[float]) -> list[Any]:
        before_step(self._inner)
        plan, adapted = Plan(), []
        for group, decay in zip(self.param_groups, decays):
            if params := [p for p in group["params"] if p.grad is not None]:
                lists = TensorLists([gradients_of(params), params])
                adapted.append(
                    (lists, larc_norms(lists), (group["lr"], decay, self.trust_coefficient, self.eps, self.clip))
                )
                larc(*adapted[-1], plan)
        plan.run()
        return adapted
