"""Self-attention as a function, with a scale of the caller's."""

from torch import Tensor

from apex._ops.attention import Mask
from apex.contrib.multihead_attn._block import Projection
from apex.contrib.multihead_attn._functional import attention

__all__ = ["SelfAttnFunc", "self_attn_func"]


def self_attn_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    scale: float,
    query: Tensor,
    in_weight: Tensor,
    out_weight: Tensor,
    in_bias: Tensor | None,
    out_bias: Tensor | None,
    mask: Tensor | None,
    mask_additive: bool,
    dropout_prob: float,
) -> Tensor:
    """The output of `SelfMultiheadAttn` with these weights, and with its scores multiplied by `scale`."""
    projections = [Projection(in_weight, in_bias, 3), Projection(out_weight, out_bias)]
    return attention(
        use_time_mask, is_training, heads, query, None, projections, Mask(mask, mask_additive), dropout_prob, scale
    )


class SelfAttnFunc:
    """`apply` is `self_attn_func`. Its derivative is that of the operators it calls."""

    apply = staticmethod(self_attn_func)
