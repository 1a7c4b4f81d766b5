"""A pre-norm block of cross-attention as a function."""

import functools

from torch import Tensor

from apex._ops.attention import Mask
from apex.contrib.multihead_attn._block import Projection, normalised
from apex.contrib.multihead_attn._functional import attention

__all__ = ["FastEncdecAttnNormAddFunc", "fast_encdec_attn_norm_add_func"]


def fast_encdec_attn_norm_add_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    query: Tensor,
    key: Tensor,
    norm_gain: Tensor,
    norm_shift: Tensor,
    q_weight: Tensor,
    kv_weight: Tensor,
    out_weight: Tensor,
    mask: Tensor | None,
    dropout_prob: float,
) -> Tensor:
    """The output of `EncdecMultiheadAttn` with these weights and `include_norm_add`."""
    projections = [Projection(q_weight), Projection(kv_weight, parts=2), Projection(out_weight)]
    norm = functools.partial(normalised, norm_gain, norm_shift)
    return attention(use_time_mask, is_training, heads, query, key, projections, Mask(mask), dropout_prob, norm=norm)


class FastEncdecAttnNormAddFunc:
    """`apply` is `fast_encdec_attn_norm_add_func`. Its derivative is that of the operators it calls."""

    apply = staticmethod(fast_encdec_attn_norm_add_func)
