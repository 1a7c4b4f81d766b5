"""Self-attention."""

from torch import Tensor

from apex._ops.attention import Mask
from apex.contrib.multihead_attn._base import MultiheadAttnBase

__all__ = ["SelfMultiheadAttn"]

_PACKED = [("in_proj_weight", "in_proj_bias", 3)]
_SEPARATE = [("q_weight", "q_bias", 1), ("k_weight", "k_bias", 1), ("v_weight", "v_bias", 1)]


class SelfMultiheadAttn(MultiheadAttnBase):
    """Multi-head self-attention. The rows of `in_proj_weight` run q, k, v of head 0, then of head 1, and so on.

    With `include_norm_add` it is a whole pre-norm block: query + dropout(attention(layer_norm(query))).
    With `mask_additive`, `key_padding_mask` is added to the scores.
    `impl` chooses only the names of the norm's parameters.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
        separate_qkv_params: bool = False,
        mask_additive: bool = False,
    ) -> None:
        projections = _SEPARATE if separate_qkv_params else _PACKED
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl, projections)
        self.separate_qkv_params, self.mask_additive = separate_qkv_params, mask_additive

    def forward(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        is_training: bool = True,
    ) -> tuple[Tensor, None]:
        """(output, None) for `query` (time, batch, embed_dim). `key`, `value` and `need_weights` are ignored.

        Non-zero entries of `key_padding_mask` (batch, time) and `attn_mask` (time, time) hide keys.
        `is_training`, and not the module's mode, turns dropout on.
        """
        return self._attend(query, None, Mask(key_padding_mask, self.mask_additive), Mask(attn_mask), is_training)
