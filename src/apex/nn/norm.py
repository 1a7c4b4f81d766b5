"""Layer norm and RMS norm with the options of today's models, alone and fused with the residual sum before them."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from apex._ops.row_norm import add_row_norm, check_dropout, check_group_size, check_output, gated_row_norm, row_norm
from apex._ops.row_norm.settings import as_shape

__all__ = [
    "AddLayerNorm",
    "AddRMSNorm",
    "LayerNorm",
    "RMSNorm",
    "add_layer_norm",
    "add_rms_norm",
    "layer_norm",
    "rms_norm",
]

OutputDtype: TypeAlias = Literal["input", "weight", "promoted"] | torch.dtype | None


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    output_dtype: OutputDtype = None,
) -> Tensor:
    """(input − mean) / sqrt(variance + eps) · weight + bias, over the trailing dimensions `normalized_shape`.

    With `zero_centered`, the gain is 1 + weight. The result is rounded once, to `output_dtype`: a dtype, that of the
    "input" or the "weight", or the two "promoted". By default it is the one that `F.layer_norm` would give here.
    """
    return row_norm(input, weight, bias, normalized_shape, eps, True, output_dtype, False, zero_centered)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    zero_centered: bool = False,
    output_dtype: OutputDtype = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    group_size: int | None = None,
) -> Tensor:
    """input / sqrt(mean(input²) + eps) · weight, with the options of `layer_norm`. The default dtype is `F.rms_norm`'s.

    silu(`gate`) multiplies the result, or with `gate_first` the input. With `group_size`, the mean is taken over each
    run of that many elements, and the weight still has `normalized_shape`.
    """
    return gated_row_norm(
        input, gate, weight, normalized_shape, eps, output_dtype, zero_centered, gate_first, group_size
    )


def add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    dropout: float = 0.0,
    training: bool = True,
    zero_centered: bool = False,
    output_dtype: OutputDtype = None,
) -> tuple[Tensor, Tensor]:
    """(`layer_norm` of total, total), where total = residual + dropout(input + input_bias).

    The total is rounded to the promoted dtype of `input` and `residual` before its norm is taken. With nothing to
    add or drop, it is `input` itself: use it in the place of `input`, and backward adds its gradient in the same pass.
    """
    options = (normalized_shape, eps, True, output_dtype, zero_centered, dropout, training)
    return add_row_norm(input, residual, weight, bias, input_bias, *options)


def add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    input_bias: Tensor | None = None,
    dropout: float = 0.0,
    training: bool = True,
    zero_centered: bool = False,
    output_dtype: OutputDtype = None,
) -> tuple[Tensor, Tensor]:
    """(`rms_norm` of total, total), with the total of `add_layer_norm`."""
    options = (normalized_shape, eps, False, output_dtype, zero_centered, dropout, training)
    return add_row_norm(input, residual, weight, None, input_bias, *options)


class _Options(nn.Module):
    """What the four modules add to PyTorch's. It comes before those among their bases."""

    weight: Any
    zero_centered = False
    output_dtype: OutputDtype = None

    def _set_options(self, zero_centered: bool, output_dtype: OutputDtype) -> None:
        check_output(output_dtype)
        self.zero_centered, self.output_dtype = zero_centered, output_dtype
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Make the gain 1, and any bias 0."""
        super().reset_parameters()  # type: ignore[misc]
        if self.zero_centered and self.weight is not None:
            nn.init.zeros_(self.weight)

    def extra_repr(self) -> str:
        names = ("zero_centered", "output_dtype", "gate_first", "group_size", "dropout")
        chosen = [f"{name}={value!r}" for name in names if (value := getattr(self, name, None))]
        return ", ".join([super().extra_repr(), *chosen])


class LayerNorm(_Options, nn.LayerNorm):
    """`torch.nn.LayerNorm` with the options of `layer_norm`. With `zero_centered`, the weight starts at 0.

    (Ba et al., 2016, arXiv:1607.06450.)
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered: bool = False,
        output_dtype: OutputDtype = None,
    ) -> None:
        super().__init__(list(as_shape(normalized_shape)), eps, elementwise_affine, bias, device, dtype)
        self._set_options(zero_centered, output_dtype)

    def forward(self, input: Tensor) -> Tensor:
        options = (self.normalized_shape, self.eps, True, self.output_dtype, False, self.zero_centered)
        return row_norm(input, self.weight, self.bias, *options)


class RMSNorm(_Options, nn.RMSNorm):
    """`torch.nn.RMSNorm` with the options of `rms_norm`. With `zero_centered`, the weight starts at 0.

    (Zhang and Sennrich, 2019, arXiv:1910.07467.)
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered: bool = False,
        output_dtype: OutputDtype = None,
        gate_first: bool = False,
        group_size: int | None = None,
    ) -> None:
        super().__init__(list(as_shape(normalized_shape)), eps, elementwise_affine, device, dtype)
        check_group_size(group_size, self.normalized_shape)
        self._set_options(zero_centered, output_dtype)
        self.gate_first, self.group_size = gate_first, group_size

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        options = (self.eps, self.output_dtype, self.zero_centered, self.gate_first, self.group_size)
        return gated_row_norm(x, gate, self.weight, self.normalized_shape, *options)


class AddLayerNorm(_Options, nn.LayerNorm):
    """`add_layer_norm` with the arguments and parameters of `LayerNorm`. `dropout` acts in training mode only."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        dropout: float = 0.0,
        zero_centered: bool = False,
        output_dtype: OutputDtype = None,
    ) -> None:
        check_dropout(dropout)
        super().__init__(list(as_shape(normalized_shape)), eps, elementwise_affine, bias, device, dtype)
        self._set_options(zero_centered, output_dtype)
        self.dropout = dropout

    def forward(  # type: ignore[override]
        self, input: Tensor, residual: Tensor | None = None, input_bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        options = (self.eps, True, self.output_dtype, self.zero_centered, self.dropout, self.training)
        return add_row_norm(input, residual, self.weight, self.bias, input_bias, self.normalized_shape, *options)


class AddRMSNorm(_Options, nn.RMSNorm):
    """`add_rms_norm` with the arguments and parameters of `RMSNorm`. `dropout` acts in training mode only."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        dropout: float = 0.0,
        zero_centered: bool = False,
        output_dtype: OutputDtype = None,
    ) -> None:
        check_dropout(dropout)
        super().__init__(list(as_shape(normalized_shape)), eps, elementwise_affine, device, dtype)
        self._set_options(zero_centered, output_dtype)
        self.dropout = dropout

    def forward(  # type: ignore[override]
        self, input: Tensor, residual: Tensor | None = None, input_bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        options = (self.eps, False, self.output_dtype, self.zero_centered, self.dropout, self.training)
        return add_row_norm(input, residual, self.weight, None, input_bias, self.normalized_shape, *options)
