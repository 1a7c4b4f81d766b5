"""Layer norm of (rows, width) input without autograd, with its output in the dtype of `gamma`."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.row_norm import row_norm_backward, row_norm_forward, settle

# `ln_bwd` is not told epsilon, which only bounds the gain that a memory-efficient backward divides by.
_LEAST_GAIN = 1e-12


def ln_fwd(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> list[Any]:
    """Returns y, mean, rsigma."""
    return list(row_norm_forward(x, gamma, beta, settle(x, gamma, beta, gamma.shape, epsilon, True, "weight")))


def ln_bwd(
    dy: Tensor,
    saved: Tensor,
    mean: Tensor | None,
    rsigma: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    memory_efficient: bool = False,
) -> list[Any]:
    """Returns dx, dgamma, dbeta, and the last two again as float32 rows. `saved` is y if `memory_efficient`, else x."""
    if beta is None:
        if memory_efficient:
            raise RuntimeError("beta is None, but memory_efficient=True needs it to recover the input.")
        beta = gamma  # only its shape and dtype are used
    settings = settle(saved, gamma, beta, gamma.shape, _LEAST_GAIN, True, memory_efficient=memory_efficient)
    grads: Any = row_norm_backward(dy, saved, gamma, beta, mean, rsigma, settings)
    return [*grads, *(grad.to(torch.float32, copy=True).reshape(1, -1) for grad in grads[1:])]
