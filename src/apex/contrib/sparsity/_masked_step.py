"""Makes an optimizer's `step` keep pruned weights at zero."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision.checkpoints import without
from apex._mixed_precision.wrapping import Method, split_closure, wrap_method
from apex._runtime import gate
from apex.contrib.sparsity._optimizer_view import OptimizerView
from apex.contrib.sparsity._selection import Pruned


class MaskedStep:
    """Wraps `step` on the instance, since wrappers and amp have work to do after the hooks of torch.optim have run."""

    def __init__(self, optimizer: Any, pruned: list[Pruned]) -> None:
        self.view, self.pruned = OptimizerView(optimizer), pruned
        # A sharded optimizer takes each gradient away during backward, so it must be masked on arrival.
        early = [e for e in pruned if e.weight.requires_grad] if self.view.sharded is not None else []
        self._handles = [entry.weight.register_hook(functools.partial(_masked_gradient, entry)) for entry in early]
        self._wrap_methods()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An optimizer that was copied with its model keeps that one pruned."""
        vars(self).update(state)
        self._wrap_methods()

    def release(self) -> None:
        """Others may have wrapped `step` since, so the wrapper stays, with nothing to mask."""
        self.pruned = []
        for handle in self._handles:
            handle.remove()

    def _wrap_methods(self) -> None:
        wrap_method(self.view.optimizer, "step", self._step)
        if hasattr(self.view.optimizer, "__getstate__"):
            wrap_method(self.view.optimizer, "__getstate__", self._getstate)

    def _getstate(self, _: Any, plain: Method) -> dict[str, Any]:
        state = without(plain(), "step", "__getstate__")
        return {**state, "_masked_step": self} if self.pruned else state

    def _step(self, _: Any, plain: Method, /, *args: Any, **kwargs: Any) -> Any:
        closure, arguments_with = split_closure(args, kwargs)
        args, kwargs = arguments_with(closure and self._masking(closure))
        self._mask(gradients=True)
        result = plain(*args, **kwargs)
        self._mask(gradients=False)
        return result

    def _masking(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def evaluate(*args: Any, **kwargs: Any) -> Any:
            self._mask(gradients=False)  # a line search has moved the weights
            loss = closure(*args, **kwargs)
            self._mask(gradients=True)
            return loss

        return evaluate

    @gate.never_compiled
    def _mask(self, gradients: bool) -> None:
        if not gradients and self.view.sharded is not None:
            self.view.sharded.param_sync()  # the new weights may still be on their way
        masters, zeros = self.view.masters(), {}
        for entry in self.pruned:
            weight, mask = entry.weight, entry.mask
            for owner in (weight, masters.get(weight)):
                if owner is None or (tensor := owner.grad if gradients else owner) is None:
                    continue
                if tensor.is_sparse:
                    owner.grad = _masked_sparse(tensor, mask)
                    continue
                # Through `.data`, or masters would take this for a caller's edit and be rebuilt at every step.
                data = tensor.data
                if (key := (data.device, data.dtype)) not in zeros:
                    zeros[key] = data.new_zeros(())
                # Not a product, which would leave a NaN where a pruned element had overflowed.
                torch.where(mask.to(key[0]), data, zeros[key], out=data)


def _masked_gradient(entry: Pruned, gradient: Tensor) -> Tensor:
    return _masked_sparse(gradient.clone(), entry.mask) if gradient.is_sparse else gradient.where(entry.mask, 0)


def _masked_sparse(gradient: Tensor, mask: Tensor) -> Tensor:
    gradient = gradient.coalesce()
    gradient.values().mul_(mask[tuple(gradient.indices())])
    return gradient
