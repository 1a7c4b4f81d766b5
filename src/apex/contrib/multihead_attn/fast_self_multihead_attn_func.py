"""Self-attention as a function."""

from torch import Tensor

from apex._ops.attention import Mask
from apex.contrib.multihead_attn._block import Projection
from apex.contrib.multihead_attn._functional import attention

__all__ = ["FastSelfAttnFunc", "fast_self_attn_func"]


def fast_self_attn_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    query: Tensor,
    in_weight: Tensor,
    out_weight: Tensor,
    in_bias: Tensor | None,
    out_bias: Tensor | None,
    mask: Tensor | None,
    mask_additive: bool,
    dropout_prob: float,
) -> Tensor:
    """The output of `SelfMultiheadAttn` with these weights."""
    projections = [Projection(in_weight, in_bias, 3), Projection(out_weight, out_bias)]
    return attention(
        use_time_mask, is_training, heads, query, None, projections, Mask(mask, mask_additive), dropout_prob
    )


class FastSelfAttnFunc:
    """`apply` is `fast_self_attn_func`. Its derivative is that of the operators it calls."""

    apply = staticmethod(fast_self_attn_func)
