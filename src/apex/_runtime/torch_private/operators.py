"""PyTorch's fused operators that have no public name. One that has gone is None, and public ones do its work."""

import torch.nn.functional as F
from torch import Tensor

from apex._runtime.torch_private.lookup import find

# The public `lstm_cell` would repeat the input's product, and takes no projection.
fused_lstm_cell = find("ops.aten._thnn_fused_lstm_cell.default")
fused_weight_norm = find("_weight_norm")
fused_adam, fused_adamw = find("_fused_adam_"), find("_fused_adamw_")
scaled_mm = find("_scaled_mm")
flash_attention = find("_scaled_dot_product_flash_attention")
efficient_attention = find("_scaled_dot_product_efficient_attention")
_addmm_activation = find("_addmm_activation")
_flash_forward = find("ops.aten._flash_attention_forward.default")
_flash_backward = find("ops.aten._flash_attention_backward.default")
_efficient_forward = find("ops.aten._efficient_attention_forward.default")

# Where one is false, the caller must choose another engine.
HAS_PACKED_FLASH = _flash_forward is not None and _flash_backward is not None
HAS_PACKED_EFFICIENT = _efficient_forward is not None


def linear_with_epilogue(x: Tensor, weight: Tensor, bias: Tensor, gelu: bool = False) -> Tensor:
    """ReLU or GELU of x·weightᵀ + bias in one kernel, without autograd. The GELU is the tanh form only on a GPU."""
    if _addmm_activation is not None:
        return _addmm_activation(bias, x, weight.t(), use_gelu=gelu)
    y = F.linear(x, weight, bias)
    return F.gelu(y, approximate="tanh" if x.is_cuda else "none") if gelu else y.relu_()


def packed_flash_forward(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, dropout: float, scale: float
) -> tuple[Tensor, ...]:
    """From (total, heads, d) tensors: the differentiable output, then the three tensors that backward also needs.

    Rows past the last offset are left unwritten, here and in the gradients.
    """
    return _flash_forward(q, k, v, offsets, offsets, longest, longest, dropout, False, False, scale=scale)[:4]


def packed_flash_backward(
    grad: Tensor, qkv: Tensor, results: list[Tensor], offsets: Tensor, longest: int, dropout: float, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv from the `results` of `packed_flash_forward`."""
    out, logsumexp, *rng = results
    return _flash_backward(
        grad, *qkv.unbind(1), out, logsumexp, offsets, offsets, longest, longest, dropout, False, *rng, scale=scale
    )


def packed_efficient_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, scale: float) -> Tensor:
    """Like the output of `packed_flash_forward`, for float32, wide heads and older GPUs. It has no dropout."""
    results = _efficient_forward(
        q[None], k[None], v[None], None, offsets, offsets, longest, longest, 0.0, 0, True, scale=scale
    )
    return results[0].squeeze(0)
