"""Cross-attention as a function."""

from torch import Tensor

from apex._ops.attention import Mask
from apex.contrib.multihead_attn._block import Projection
from apex.contrib.multihead_attn._functional import attention

__all__ = ["FastEncdecAttnFunc", "fast_encdec_attn_func"]


def fast_encdec_attn_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    query: Tensor,
    key: Tensor,
    q_weight: Tensor,
    kv_weight: Tensor,
    out_weight: Tensor,
    mask: Tensor | None,
    dropout_prob: float,
) -> Tensor:
    """The output of `EncdecMultiheadAttn` with these weights."""
    projections = [Projection(q_weight), Projection(kv_weight, parts=2), Projection(out_weight)]
    return attention(use_time_mask, is_training, heads, query, key, projections, Mask(mask), dropout_prob)


class FastEncdecAttnFunc:
    """`apply` is `fast_encdec_attn_func`. Its derivative is that of the operators it calls."""

    apply = staticmethod(fast_encdec_attn_func)
