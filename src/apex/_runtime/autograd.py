"""What the autograd Functions around kernels have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._runtime.gate import use_kernel
from apex._runtime.torch_private import is_lazy_zero, materialised


def use_backward_kernel(grad: Tensor, *saved: Tensor | None) -> bool:
    """Whether a backward takes its kernel. It cannot if it is itself differentiated, traced or batched."""
    return not torch.is_grad_enabled() and use_kernel(grad, *saved)


def all_materialised(tensors: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([None if tensor is None else materialised(tensor) for tensor in tensors])


def materialise_gradient(output: Tensor) -> None:
    """For eager code. The backward of PyTorch's norms takes lazy zeros for dense ones, and reads past their end."""
    if (node := output.grad_fn) is not None:
        node.register_prehook(_without_lazy_zeros)


def _without_lazy_zeros(grads: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return all_materialised(grads) if grads[0] is not None and is_lazy_zero(grads[0]) else None


def gradients_through(
    twin: Callable[..., Any], inputs: Sequence[Tensor | None], grad: Any
) -> tuple[Tensor | None, ...]:
    """The gradients of `twin(*inputs)`, themselves differentiable. An input that is None gets None.

    If the twin returns a tuple, `grad` is a tuple for its leading results, with None for those that have no gradient.
    """
    is_several = isinstance(grad, tuple)

    def of_tensors(*tensors: Tensor) -> Any:
        given = iter(tensors)
        results = twin(*[None if tensor is None else next(given) for tensor in inputs])
        return [result for result, one in zip(results, grad) if one is not None] if is_several else results

    pull_back = torch.func.vjp(of_tensors, *[tensor for tensor in inputs if tensor is not None])[1]
    found = iter(pull_back([one for one in grad if one is not None] if is_several else grad))
    return tuple(None if tensor is None else next(found) for tensor in inputs)


def fresh(output: Tensor) -> Tensor:
    """What a `forward` that torch.compile may trace must return.

    PyTorch 2.11 gives a zero gradient to an output that is also an intermediate value, as after a cast to the same
    dtype. The compiler removes the copy.
    """
    return output.clone() if torch.compiler.is_compiling() else output


class GatedFunction(torch.autograd.Function):
    """Base of the public Functions, whose `apply` goes through the gate like any other call of the operation.

    So `apply` works under vmap and on DTensors, where a Function could not. `forward` and `backward` serve
    torch.compile, which traces them instead of `apply`, and callers' subclasses that override either.
    """

    operation: Callable[..., Any]

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Call the Function. A class that defines `operation` runs that, with the same arguments."""
        if "operation" in cls.__dict__:
            return cls.operation(*args, **kwargs)
        return super().apply(*args, **kwargs)
