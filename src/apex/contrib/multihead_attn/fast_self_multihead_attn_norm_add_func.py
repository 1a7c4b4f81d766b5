"""A pre-norm block of self-attention as a function."""

import functools

from torch import Tensor

from apex._ops.attention import Mask
from apex.contrib.multihead_attn._block import Projection, normalised
from apex.contrib.multihead_attn._functional import attention

__all__ = ["FastSelfAttnNormAddFunc", "fast_self_attn_norm_add_func"]


def fast_self_attn_norm_add_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    query: Tensor,
    norm_gain: Tensor,
    norm_shift: Tensor,
    in_weight: Tensor,
    out_weight: Tensor,
    mask: Tensor | None,
    dropout_prob: float,
) -> Tensor:
    """The output of `SelfMultiheadAttn` with these weights and `include_norm_add`."""
    projections = [Projection(in_weight, parts=3), Projection(out_weight)]
    norm = functools.partial(normalised, norm_gain, norm_shift)
    return attention(use_time_mask, is_training, heads, query, None, projections, Mask(mask), dropout_prob, norm=norm)


class FastSelfAttnNormAddFunc:
    """`apply` is `fast_self_attn_norm_add_func`. Its derivative is that of the operators it calls."""

    apply = staticmethod(fast_self_attn_norm_add_func)
