"""Cross-attention as a function, with a scale of the caller's."""

from torch import Tensor

from apex._ops.attention import Mask
from apex.contrib.multihead_attn._block import Projection
from apex.contrib.multihead_attn._functional import attention

__all__ = ["EncdecAttnFunc", "encdec_attn_func"]


def encdec_attn_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    scale: float,
    query: Tensor,
    key: Tensor,
    q_weight: Tensor,
    kv_weight: Tensor,
    out_weight: Tensor,
    q_bias: Tensor | None,
    kv_bias: Tensor | None,
    out_bias: Tensor | None,
    mask: Tensor | None,
    dropout_prob: float,
) -> Tensor:
    """The output of `EncdecMultiheadAttn` with these weights, and with its scores multiplied by `scale`."""
    projections = [Projection(q_weight, q_bias), Projection(kv_weight, kv_bias, 2), Projection(out_weight, out_bias)]
    return attention(use_time_mask, is_training, heads, query, key, projections, Mask(mask), dropout_prob, scale)


class EncdecAttnFunc:
    """`apply` is `encdec_attn_func`. Its derivative is that of the operators it calls."""

    apply = staticmethod(encdec_attn_func)
