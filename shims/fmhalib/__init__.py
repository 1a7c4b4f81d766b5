"""The passes of `apex.contrib.fmha`, one at a time and without autograd."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.attention import packed_by_hand

__all__ = ["bwd", "bwd_nl", "fwd", "fwd_nl"]


def fwd(
    qkv: Tensor, cu_seqlens: Tensor, p_dropout: float, max_s: int, is_training: bool, /, *rest: Any
) -> list[Tensor]:
    """The output, and a record for `bwd`. `rest` is up to two hints, and then a generator or None."""
    if not 1 <= len(rest) <= 3 or not isinstance(rest[-1], torch.Generator | None):
        raise TypeError(
            f"is_training is followed by {rest}, but fwd takes ([is_nl], [zero_tensors], generator or None) there."
        )
    return packed_by_hand.forward(qkv, cu_seqlens, p_dropout if is_training else 0.0, max_s, rest[-1])


fwd_nl = fwd


def bwd(
    dout: Tensor,
    qkv: Tensor,
    record: Tensor,
    cu_seqlens: Tensor,
    p_dropout: float,
    max_s: int,
    zero_tensors: bool = False,
    /,
) -> list[Tensor]:
    """The gradient of `qkv`, and an empty tensor."""
    return [packed_by_hand.backward(dout, qkv, record, cu_seqlens, p_dropout, max_s), qkv.new_empty(0)]


def bwd_nl(dout: Tensor, /, *rest: Any) -> list[Tensor]:
    """`bwd`, with a second empty tensor."""
    return [*bwd(dout, *rest), dout.new_empty(0)]
