"""Rotary position embedding (Su et al., 2021).

With (u, v) the halves of a head's first r features, those become x·cos + (−v, u)·sin, and the rest are copied.
The maths is in float32. The output has the input's dtype and shape, and the tables get no gradient.
"""

from typing import Any

from torch import Tensor

from apex._ops.rope import backward_from_context, forward_into_context, image, packed, rope, sequences
from apex._runtime.autograd import GatedFunction


def fused_apply_rotary_pos_emb(t: Tensor, freqs: Tensor, transpose_output_memory: bool = False) -> Tensor:
    """`t` is (s, b, h, d) and the angles `freqs` (s, 1, 1, r).

    The output is contiguous, or with `transpose_output_memory` its `transpose(0, 1)` is.
    """
    return rope(t, sequences(t, freqs, None, transpose_output_memory))


def fused_apply_rotary_pos_emb_cached(
    t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """As `fused_apply_rotary_pos_emb`, given the cosines and sines of the angles."""
    return rope(t, sequences(t, cos_, sin_, transpose_output_memory))


def fused_apply_rotary_pos_emb_thd(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """`t` is (tokens, h, d), with sequences that start at `cu_seqlens`. `freqs` must cover the longest of them."""
    return rope(t, packed(t, cu_seqlens, freqs))


def fused_apply_rotary_pos_emb_2d(
    t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """`t` is (b, img_h·img_w, h, d). Its first d/2 features turn by row and the rest by column.

    The tables are (1, img_h or more, 1, d/2) and (1, img_w or more, 1, d/2).
    """
    return rope(t, image(t, img_h, img_w, cos_h, sin_h, cos_w, sin_w))


class FusedRoPEFunc(GatedFunction):
    """`apply` is `fused_apply_rotary_pos_emb`."""

    operation = staticmethod(fused_apply_rotary_pos_emb)

    @staticmethod
    def forward(ctx: Any, t: Tensor, freqs: Tensor, transpose_output_memory: bool = False) -> Tensor:
        return forward_into_context(ctx, t, sequences(t, freqs, None, transpose_output_memory))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return backward_from_context(ctx, grad_output), None, None


class FusedRoPECachedFunc(GatedFunction):
    """`apply` is `fused_apply_rotary_pos_emb_cached`."""

    operation = staticmethod(fused_apply_rotary_pos_emb_cached)

    @staticmethod
    def forward(ctx: Any, t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False) -> Tensor:
        return forward_into_context(ctx, t, sequences(t, cos_, sin_, transpose_output_memory))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return backward_from_context(ctx, grad_output), None, None, None


class FusedRoPETHDFunc(GatedFunction):
    """`apply` is `fused_apply_rotary_pos_emb_thd`."""

    operation = staticmethod(fused_apply_rotary_pos_emb_thd)

    @staticmethod
    def forward(ctx: Any, t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
        return forward_into_context(ctx, t, packed(t, cu_seqlens, freqs))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return backward_from_context(ctx, grad_output), None, None


class FusedRoPE2DFunc(GatedFunction):
    """`apply` is `fused_apply_rotary_pos_emb_2d`."""

    operation = staticmethod(fused_apply_rotary_pos_emb_2d)

    @staticmethod
    def forward(
        ctx: Any, t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
    ) -> Tensor:
        return forward_into_context(ctx, t, image(t, img_h, img_w, cos_h, sin_h, cos_w, sin_w))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return backward_from_context(ctx, grad_output), None, None, None, None, None, None
