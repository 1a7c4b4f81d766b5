"""softmax(scale · x) over the last dimension, plain, masked or causal."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._runtime.autograd import use_backward_kernel
from apex._runtime.operation import Operation, Results
from apex._runtime.precision import compute_dtype
from apex._runtime.torch_private import is_plain_eager

Scale = float | Tensor

MASKED_SCORE = -10000.0


class ScaledSoftmax(Operation):
    """From (x, mask, scale, causal). The result is contiguous, and not a view. Backward needs nothing else."""

    name, tensors = "scaled_softmax", 2
    is_replayed = True

    def is_lean(self, *arguments: Any) -> bool:
        return True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        return x[None, None], x[None, None] > 1, 0.5, False

    def check(self, x: Tensor, mask: Tensor | None, scale: Scale, causal: bool) -> tuple[Scale, bool]:
        _check(x, mask, causal)
        return scale if isinstance(scale, Tensor) and (scale.is_meta or not is_plain_eager()) else float(scale), causal

    def suits_kernels(self, *arguments: Any) -> bool:
        return arguments[0].numel() > 0 and not isinstance(arguments[2], Tensor)

    def kept(self, tensors: Sequence[Any], results: Results, options: tuple[Any, ...]) -> Results:
        return results

    def twin(self, x: Tensor, mask: Tensor | None, scale: Scale, causal: bool) -> Tensor:
        scores = x.to(compute_dtype(x)) * scale
        if causal:
            future = future_mask(x)
            y = torch.where(future, 0.0, torch.where(future, float("-inf"), scores).softmax(-1))
        elif mask is not None:
            mask = mask.bool()
            y = torch.where(mask, MASKED_SCORE, scores).softmax(-1) * ~mask.all(-1, keepdim=True)
        else:
            y = scores.softmax(-1)
        return y.to(x.dtype).contiguous()

    def forward(self, x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> list[Tensor]:
        import apex._kernels.row_softmax.scaled_softmax as kernels

        if mask is not None:
            if mask.stride(3) != 1 or mask.shape[3] != x.shape[3]:
                mask = mask.expand(-1, -1, -1, x.shape[3]).contiguous()
            mask = mask.view(torch.uint8)
        return [kernels.forward(x.contiguous(), mask, scale, causal)]

    def forward_shapes(self, x: Tensor, *_: Any) -> list[Tensor]:
        return [x.new_empty(x.shape)]

    def backward(self, dy: Tensor, y: Tensor, scale: float, causal: bool) -> list[Tensor]:
        import apex._kernels.row_softmax.scaled_softmax as kernels

        return [kernels.backward(dy.contiguous(), y.contiguous(), scale, causal)]

    def backward_shapes(self, dy: Tensor, y: Tensor, *_: Any) -> list[Tensor]:
        return [y.new_empty(y.shape)]

    def backward_twin(self, dy: Tensor, y: Tensor, scale: Scale, causal: bool) -> list[Tensor]:
        probabilities = y.to(compute_dtype(y))
        products = dy * probabilities
        if causal:
            products = products.tril()
        dx = torch.addcmul(products, probabilities, products.sum(-1, keepdim=True), value=-1) * scale
        return [(dx.tril() if causal else dx).to(y.dtype).contiguous()]


scaled_softmax = ScaledSoftmax()


def scaled_softmax_forward(x: Tensor, mask: Tensor | None, scale: Scale, causal: bool) -> Tensor:
    """No autograd."""
    with torch.no_grad():
        return scaled_softmax(x, mask, scale, causal)


def scaled_softmax_backward(dy: Tensor, y: Tensor, scale: Scale, causal: bool) -> Tensor:
    """scale · y · (dy − Σ dy·y), as a new tensor. No autograd."""
    _check(y, None, causal, "probabilities")
    if dy.shape != y.shape or dy.device != y.device:
        raise RuntimeError(
            f"grad_output has shape {tuple(dy.shape)} on {dy.device}, "
            f"but probabilities has shape {tuple(y.shape)} on {y.device}."
        )
    with torch.no_grad():
        if y.numel() and use_backward_kernel(dy, y):
            return scaled_softmax.backward(dy, y, float(scale), causal)[0]
        return scaled_softmax.backward_twin(dy, y, scale, causal)[0]


def future_mask(x: Tensor) -> Tensor:
    """True for the keys after each query, where the queries are the last of the keys."""
    queries, keys = x.shape[-2:]
    return x.new_ones((queries, keys), dtype=torch.bool).triu(keys - queries + 1)


def _check(x: Tensor, mask: Tensor | None, causal: bool, name: str = "input") -> None:
    shape = x.shape
    if not shape or not x.is_floating_point():
        raise RuntimeError(f"{name} is {x.dtype} of shape {tuple(shape)}, but softmax needs floating-point rows.")
    if causal and (len(shape) < 2 or shape[-1] != shape[-2]):
        raise RuntimeError(
            f"{name} has shape {tuple(shape)}, but the causal softmax needs as many queries as keys. "
            "Use the masked softmax with a mask of your own."
        )
    if mask is None:
        return
    if mask.dtype not in (torch.bool, torch.uint8):
        raise RuntimeError(f"mask has dtype {mask.dtype}, but must be bool or uint8, with 1 for a hidden key.")
    if len(shape) != 4 or mask.dim() != 4 or any(m != 1 and m != n for m, n in zip(mask.shape, shape)):
        raise RuntimeError(
            f"mask has shape {tuple(mask.shape)} and {name} {tuple(shape)}. Both must be "
            "(batch, heads, queries, keys), where any size of the mask may be 1."
        )
    if mask.device != x.device:
        raise RuntimeError(f"mask is on {mask.device}, but {name} is on {x.device}. Move it there.")
