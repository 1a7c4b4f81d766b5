"""Attention's scale, mask and softmax as one operation, computed in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._ops.scaled_softmax import Scale, future_mask, scaled_softmax
from apex._runtime.autograd import GatedFunction
from apex._runtime.operands import follow_autocast
from apex.transformer.enums import AttnMaskType

MaskFunction = Callable[[Tensor, Tensor], Tensor]


class ScaledSoftmax(GatedFunction):
    """`apply(inputs, scale)` is softmax(scale · inputs) over the last dimension."""

    @staticmethod
    def operation(inputs: Tensor, scale: Scale) -> Tensor:
        """What `apply` runs."""
        return scaled_softmax(inputs, None, scale, False)

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: Scale) -> Tensor:
        return scaled_softmax.forward_into(ctx, inputs, None, scale, False)

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> Any:
        return *scaled_softmax.backward_from(ctx, output_grads), None


class ScaledUpperTriangMaskedSoftmax(GatedFunction):
    """`apply(inputs, scale)` is the causal form, for square matrices: all above the diagonal is exactly 0."""

    @staticmethod
    def operation(inputs: Tensor, scale: Scale) -> Tensor:
        """What `apply` runs."""
        return scaled_softmax(inputs, None, scale, True)

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: Scale) -> Tensor:
        return scaled_softmax.forward_into(ctx, inputs, None, scale, True)

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> Any:
        return *scaled_softmax.backward_from(ctx, output_grads), None


class ScaledMaskedSoftmax(GatedFunction):
    """`apply(inputs, mask, scale)` puts −10000 for the scaled scores where `mask` is 1. A row of 1s gives zeros."""

    @staticmethod
    def operation(inputs: Tensor, mask: Tensor | None, scale: Scale) -> Tensor:
        """What `apply` runs."""
        return scaled_softmax(inputs, mask, scale, False)

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, mask: Tensor | None, scale: Scale) -> Tensor:
        return scaled_softmax.forward_into(ctx, inputs, mask, scale, False)

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> Any:
        return *scaled_softmax.backward_from(ctx, output_grads), None, None


class GenericScaledMaskedSoftmax(ScaledMaskedSoftmax):
    """The same as `ScaledMaskedSoftmax`, which takes every shape too."""

    operation = staticmethod(ScaledMaskedSoftmax.operation)


def scaled_upper_triang_masked_softmax(inputs: Tensor, _: object, scale: Scale) -> Tensor:
    """The causal softmax of (batch, heads, length, length) scores. Follows autocast."""
    return scaled_softmax(follow_autocast(inputs), None, scale, True)


def scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: Scale) -> Tensor:
    """The softmax of (batch, heads, queries, keys) scores, hiding keys where `mask` is 1. Follows autocast."""
    return scaled_softmax(follow_autocast(inputs), mask, scale, False)


def generic_scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: Scale) -> Tensor:
    """The same as `scaled_masked_softmax`."""
    return scaled_masked_softmax(inputs, mask, scale)


class FusedScaleMaskSoftmax(torch.nn.Module):
    """Scale, mask and softmax for scores of shape (batch, heads, queries, keys).

    Where `is_kernel_available`, this is one of the functions above, and `mask_func` is not called. Elsewhere it is
    softmax(mask_func(scale · scores, mask)), in float32 if `softmax_in_fp32`.
    """

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: AttnMaskType,
        scaled_masked_softmax_fusion: bool,
        mask_func: MaskFunction | None,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__()
        if input_in_fp16 and input_in_bf16:
            raise RuntimeError("input_in_fp16 and input_in_bf16 are both set. Set only the one that the input has.")
        if scale is not None and not softmax_in_fp32:
            raise RuntimeError(f"scale is {scale}, which needs softmax_in_fp32=True.")
        # By name, since callers pass Megatron's own enum too.
        if getattr(attn_mask_type, "name", None) not in AttnMaskType.__members__:
            raise ValueError(f"attn_mask_type is {attn_mask_type!r}. Pass AttnMaskType.padding or AttnMaskType.causal.")
        self.input_in_fp16 = input_in_fp16
        self.input_in_bf16 = input_in_bf16
        self.input_in_float16 = input_in_fp16 or input_in_bf16
        self.attn_mask_type = attn_mask_type
        self.scaled_masked_softmax_fusion = scaled_masked_softmax_fusion
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32
        self.scale = scale

    def forward(self, input: Tensor, mask: Tensor | None) -> Tensor:
        if input.dim() != 4:
            raise RuntimeError(f"input has shape {tuple(input.shape)}, but must be (batch, heads, queries, keys).")
        if self.is_kernel_available(mask, *input.shape):
            return self.forward_fused_softmax(input, mask)
        return self.forward_torch_softmax(input, mask)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        """NVIDIA Apex's rule. The kernel takes any shape, but callers can see whether `mask_func` is used."""
        if not (self.scaled_masked_softmax_fusion and self.input_in_float16 and 16 < sk <= 16384):
            return False
        if sq % 4 or sk % 4 or b * np % 4:
            return False
        return (b * np if self._is_causal() else sq) % self.get_batch_per_block(sq, sk, b, np) == 0

    def forward_fused_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        """The fused path, whatever `is_kernel_available` says."""
        softmax = scaled_upper_triang_masked_softmax if self._is_causal() else scaled_masked_softmax
        return softmax(input, mask, 1.0 if self.scale is None else self.scale)

    def forward_torch_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        """The unfused path, which masks with `mask_func`."""
        widened = self.input_in_float16 and self.softmax_in_fp32
        scores = input.float() if widened else input
        if self.scale is not None:
            scores = scores * self.scale
        if mask is not None:
            if self.mask_func is None:
                raise RuntimeError(f"mask_func is None, but input of shape {tuple(input.shape)} is masked through it.")
            scores = self.mask_func(scores, mask)
        elif self._is_causal():
            if input.shape[-2] > input.shape[-1]:
                raise RuntimeError(f"input has shape {tuple(input.shape)}, with more queries than keys. Pass a mask.")
            scores = scores.masked_fill(future_mask(scores), float("-inf"))
        probabilities = scores.softmax(-1)
        if widened:
            return probabilities.to(torch.float16 if self.input_in_fp16 else torch.bfloat16)
        return probabilities.to(scores.dtype) if input.is_cpu else probabilities  # amp's O1 widens it there

    @staticmethod
    def get_batch_per_block(sq: int, sk: int, b: int, np: int) -> int:
        """The divisor in `is_kernel_available`. It depends on `sk` alone."""
        if sk > 16:
            return 4 if sk > 128 else 8
        return 256 >> max(sk - 1, 0).bit_length()

    def _is_causal(self) -> bool:
        return self.attn_mask_type.name == "causal"


class GenericFusedScaleMaskSoftmax(FusedScaleMaskSoftmax):
    """The padding form, fused for every shape."""

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        scaled_masked_softmax_fusion: bool,
        mask_func: MaskFunction | None,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        fusion = scaled_masked_softmax_fusion
        super().__init__(input_in_fp16, input_in_bf16, AttnMaskType.padding, fusion, mask_func, softmax_in_fp32, scale)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        """Whether fusion is on. The shape plays no part."""
        return bool(self.scaled_masked_softmax_fusion)
