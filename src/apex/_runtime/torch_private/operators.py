"""The private PyTorch operators that reach cuBLAS's epilogues and the kernels for packed attention."""

import torch
from torch import Tensor


def linear_with_epilogue(x: Tensor, weight: Tensor, bias: Tensor, gelu: bool = False) -> Tensor:
    """ReLU or GELU of x·weightᵀ + bias in one kernel, without autograd. The GELU is the tanh form only on a GPU."""
    return torch._addmm_activation(bias, x, weight.t(), use_gelu=gelu)


def packed_flash_forward(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, dropout: float, scale: float
) -> tuple[Tensor, ...]:
    """From (total, heads, d) tensors: the differentiable output, then the three tensors that backward also needs.

    Rows past the last offset are left unwritten, here and in the gradients.
    """
    operator = torch.ops.aten._flash_attention_forward.default
    return operator(q, k, v, offsets, offsets, longest, longest, dropout, False, False, scale=scale)[:4]


def packed_flash_backward(
    grad: Tensor, qkv: Tensor, results: list[Tensor], offsets: Tensor, longest: int, dropout: float, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv from the `results` of `packed_flash_forward`."""
    out, logsumexp, *rng = results
    return torch.ops.aten._flash_attention_backward.default(
        grad, *qkv.unbind(1), out, logsumexp, offsets, offsets, longest, longest, dropout, False, *rng, scale=scale
    )


def packed_efficient_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, scale: float) -> Tensor:
    """Like the output of `packed_flash_forward`, for float32, wide heads and older GPUs. It has no dropout."""
    operator = torch.ops.aten._efficient_attention_forward.default
    results = operator(q[None], k[None], v[None], None, offsets, offsets, longest, longest, 0.0, 0, True, scale=scale)
    return results[0].squeeze(0)
