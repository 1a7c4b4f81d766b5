"""Layer norm and RMS norm without autograd. `mean` and `invvar`, the reciprocal standard deviation, are flat.

In each backward, `saved` is the input, or the output if `memory_efficient`; `mean` may then be None.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apex._ops.row_norm import Output, row_norm_backward, row_norm_forward, settle

Shape = Sequence[int]


def _forward(
    x: Tensor, shape: Shape, weight: Any, bias: Any, eps: float, centred: bool, output: Output
) -> list[Tensor]:
    results = row_norm_forward(x, weight, bias, settle(x, weight, bias, shape, eps, centred, output))
    return [result for result in results if result is not None]


def forward(input: Tensor, normalized_shape: Shape, eps: float) -> list[Tensor]:
    """Returns y, mean, invvar."""
    return _forward(input, normalized_shape, None, None, eps, True, "input")


def forward_affine(input: Tensor, normalized_shape: Shape, weight: Tensor, bias: Tensor, eps: float) -> list[Tensor]:
    """Returns y, mean, invvar."""
    return _forward(input, normalized_shape, weight, bias, eps, True, "input")


def forward_affine_mixed_dtypes(
    input: Tensor, normalized_shape: Shape, weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    """Returns y in the dtype of `weight`, mean, invvar."""
    return _forward(input, normalized_shape, weight, bias, eps, True, "weight")


def rms_forward(input: Tensor, normalized_shape: Shape, eps: float) -> list[Tensor]:
    """Returns y, invvar."""
    return _forward(input, normalized_shape, None, None, eps, False, "input")


def rms_forward_affine(input: Tensor, normalized_shape: Shape, weight: Tensor, eps: float) -> list[Tensor]:
    """Returns y, invvar."""
    return _forward(input, normalized_shape, weight, None, eps, False, "input")


def rms_forward_affine_mixed_dtypes(input: Tensor, normalized_shape: Shape, weight: Tensor, eps: float) -> list[Tensor]:
    """Returns y in the dtype of `weight`, invvar."""
    return _forward(input, normalized_shape, weight, None, eps, False, "weight")


def backward_affine(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    memory_efficient: bool = False,
) -> list[Any]:
    """Returns dx, dweight, dbias."""
    settings = settle(saved, weight, bias, normalized_shape, eps, True, memory_efficient=memory_efficient)
    return list(row_norm_backward(dy, saved, weight, bias, mean, invvar, settings))


def backward(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    normalized_shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """Returns dx."""
    return backward_affine(dy, mean, invvar, saved, normalized_shape, None, None, eps, memory_efficient)[0]


def rms_backward_affine(
    dy: Tensor,
    invvar: Tensor,
    saved: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None,
    eps: float,
    memory_efficient: bool = False,
) -> list[Any]:
    """Returns dx, dweight."""
    settings = settle(saved, weight, None, normalized_shape, eps, False, memory_efficient=memory_efficient)
    return list(row_norm_backward(dy, saved, weight, None, None, invvar, settings)[:2])


def rms_backward(
    dy: Tensor, invvar: Tensor, saved: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
) -> Tensor:
    """Returns dx."""
    return rms_backward_affine(dy, invvar, saved, normalized_shape, None, eps, memory_efficient)[0]
