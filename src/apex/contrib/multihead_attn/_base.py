"""What the two attention modules share: everything but their input projections."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex._ops.attention import attend, check_dropout, combine_masks
from apex._runtime.operands import check_alike, follow_autocast
from apex.normalization.fused_layer_norm import FusedLayerNorm, fused_layer_norm_affine

NORM_EPS = 1e-5
# The names of the norm's gain and shift in a state dict, by `impl`.
NORM_KEYS = {"fast": ("lyr_nrm_gamma_weights", "lyr_nrm_beta_weights"), "default": ("lyr_nrm.weight", "lyr_nrm.bias")}


class MultiheadAttnBase(nn.Module):
    """`projections` lists the input projections as (weight's name, bias's name, rows in units of `embed_dim`)."""

    out_proj_weight: nn.Parameter
    out_proj_bias: nn.Parameter | None
    lyr_nrm_gamma_weights: nn.Parameter | None
    lyr_nrm_beta_weights: nn.Parameter | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float,
        bias: bool,
        include_norm_add: bool,
        impl: str,
        projections: Sequence[tuple[str, str, int]],
    ) -> None:
        super().__init__()
        if not 0 < num_heads <= embed_dim or embed_dim % num_heads:
            raise AssertionError(f"num_heads is {num_heads}, but it must divide embed_dim, {embed_dim}.")
        if impl not in NORM_KEYS:
            raise AssertionError(f"impl is {impl!r}, but it must be 'fast' or 'default'.")
        check_dropout("dropout", dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.scaling = self.head_dim**-0.5
        self.dropout, self.bias, self.include_norm_add, self.impl = dropout, bias, include_norm_add, impl

        self._projections = [*projections, ("out_proj_weight", "out_proj_bias", 1)]
        for name, _, parts in self._projections:
            self.register_parameter(name, nn.Parameter(torch.empty(parts * embed_dim, embed_dim)))
        for _, name, parts in self._projections:
            self.register_parameter(name, nn.Parameter(torch.empty(parts * embed_dim)) if bias else None)
        own_norm = include_norm_add and impl == "fast"
        for name in NORM_KEYS["fast"]:
            self.register_parameter(name, nn.Parameter(torch.empty(embed_dim)) if own_norm else None)
        self.lyr_nrm = FusedLayerNorm(embed_dim, NORM_EPS) if include_norm_add and not own_norm else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Weights are Xavier-uniform as for a square matrix, the packed ones too."""
        bound = math.sqrt(3 / self.embed_dim)
        for weight, bias, _ in self._projections:
            nn.init.uniform_(getattr(self, weight), -bound, bound)
            if self.bias:
                nn.init.zeros_(getattr(self, bias))
        if self.lyr_nrm is not None:
            self.lyr_nrm.reset_parameters()
        if self.lyr_nrm_gamma_weights is not None and self.lyr_nrm_beta_weights is not None:
            nn.init.ones_(self.lyr_nrm_gamma_weights)
            nn.init.zeros_(self.lyr_nrm_beta_weights)

    def extra_repr(self) -> str:
        return (
            f"{self.embed_dim}, {self.num_heads}, dropout={self.dropout}, bias={self.bias}, "
            f"include_norm_add={self.include_norm_add}, impl={self.impl!r}"
        )

    def _accept(self, name: str, x: Tensor) -> Tensor:
        """Check an input, and cast it as autocast asks."""
        if x.dim() != 3 or x.shape[2] != self.embed_dim:
            raise RuntimeError(f"{name} has shape {tuple(x.shape)}, but it needs (time, batch, {self.embed_dim}).")
        check_alike("out_proj_weight", self.out_proj_weight, x)
        return follow_autocast(x)

    def _normalise(self, query: Tensor) -> Tensor:
        if not self.include_norm_add:
            return query
        if self.lyr_nrm is not None:
            return self.lyr_nrm(query)
        gain, shift = self.lyr_nrm_gamma_weights, self.lyr_nrm_beta_weights
        return fused_layer_norm_affine(query, gain, shift, (self.embed_dim,), NORM_EPS)

    def _project(self, x: Tensor, weight: Tensor, bias: Tensor | None, parts: int) -> list[Tensor]:
        """`parts` tensors of (batch, heads, time, head_dim). Within the weight, the parts alternate head by head."""
        projected = F.linear(x.contiguous(), weight, bias)
        heads = projected.view(x.shape[0], x.shape[1], self.num_heads, parts * self.head_dim)
        return [part.permute(1, 2, 0, 3) for part in (heads.chunk(parts, 3) if parts > 1 else [heads])]

    def _attend(
        self,
        query: Tensor,
        qkv: Sequence[Tensor],
        key_padding_mask: Tensor | None,
        additive: bool,
        attn_mask: Tensor | None,
        is_training: bool,
    ) -> tuple[Tensor, None]:
        q, k, v = qkv
        dropout = float(self.dropout) if is_training else 0.0
        heads = attend(q, k, v, combine_masks(q, k, key_padding_mask, additive, attn_mask), dropout, self.scaling)
        out = F.linear(heads.permute(2, 0, 1, 3).contiguous().flatten(2), self.out_proj_weight, self.out_proj_bias)
        return query + F.dropout(out, dropout) if self.include_norm_add else out, None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Also takes the norm's parameters under the names of the other `impl`."""
        if self.include_norm_add:
            for own, other in zip(NORM_KEYS[self.impl], NORM_KEYS["default" if self.impl == "fast" else "fast"]):
                if prefix + other in state_dict and prefix + own not in state_dict:
                    state_dict[prefix + own] = state_dict.pop(prefix + other)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
