"""What the two attention modules share: their parameters, and the call of their computation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from apex._ops.attention import Mask, check_dropout
from apex.contrib.multihead_attn._block import NORM_EPS, Projection, attention_block, normalised
from apex.normalization.fused_layer_norm import FusedLayerNorm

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

    def _normalise(self, query: Tensor) -> Tensor:
        if self.lyr_nrm is not None:
            return self.lyr_nrm(query)
        return normalised(self.lyr_nrm_gamma_weights, self.lyr_nrm_beta_weights, query)

    def _attend(
        self, query: Tensor, key: Tensor | None, padding: Mask, time: Mask, is_training: bool
    ) -> tuple[Tensor, None]:
        projections = [
            Projection(getattr(self, weight), getattr(self, bias), parts) for weight, bias, parts in self._projections
        ]
        norm = self._normalise if self.include_norm_add else None
        dropout = float(self.dropout) if is_training else 0.0
        out = attention_block(query, key, projections, norm, self.num_heads, self.scaling, padding, time, dropout)
        return out, None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Also takes the norm's parameters under the names of the other `impl`."""
        if self.include_norm_add:
            for own, other in zip(NORM_KEYS[self.impl], NORM_KEYS["default" if self.impl == "fast" else "fast"]):
                if prefix + other in state_dict and prefix + own not in state_dict:
                    state_dict[prefix + own] = state_dict.pop(prefix + other)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
