"""Attention from a decoder to an encoder's output."""

from torch import Tensor, nn

from apex._ops.attention import Mask
from apex.contrib.multihead_attn._base import MultiheadAttnBase

__all__ = ["EncdecMultiheadAttn"]


class EncdecMultiheadAttn(MultiheadAttnBase):
    """Multi-head cross-attention. The rows of `in_proj_weight_kv` run k, v of head 0, then of head 1, and so on.

    With `include_norm_add` it gives query + dropout(attention(layer_norm(query), key)).
    `impl` chooses only the names of the norm's parameters.
    """

    in_proj_weight_q: nn.Parameter
    in_proj_weight_kv: nn.Parameter
    in_proj_bias_q: nn.Parameter | None
    in_proj_bias_kv: nn.Parameter | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
    ) -> None:
        projections = [("in_proj_weight_q", "in_proj_bias_q", 1), ("in_proj_weight_kv", "in_proj_bias_kv", 2)]
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl, projections)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        is_training: bool = True,
    ) -> tuple[Tensor, None]:
        """(output, None) for `query` (T, batch, embed_dim). Keys and values both come from `key` (S, batch, embed_dim).

        Non-zero entries of `key_padding_mask` (batch, S) and `attn_mask` (T, S) hide keys. `value` and `need_weights`
        are ignored. `is_training`, and not the module's mode, turns dropout on.
        """
        return self._attend(query, key, Mask(key_padding_mask), Mask(attn_mask), is_training)
