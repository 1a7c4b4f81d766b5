"""Layer norm and RMS norm as modules. Their functions and autograd Functions are importable from here too."""

import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from apex._ops.row_norm import as_shape, row_norm, row_norm_scriptable
from apex._ops.row_norm.dtypes import Named
from apex.normalization._functional import (
    fused_layer_norm,
    fused_layer_norm_affine,
    fused_rms_norm,
    fused_rms_norm_affine,
    manual_rms_norm,
    mixed_dtype_fused_layer_norm_affine,
    mixed_dtype_fused_rms_norm_affine,
)
from apex.normalization._functions import (
    FusedLayerNormAffineFunction,
    FusedLayerNormAffineMixedDtypesFunction,
    FusedLayerNormFunction,
    FusedRMSNormAffineFunction,
    FusedRMSNormAffineMixedDtypesFunction,
    FusedRMSNormFunction,
    Shape,
)

__all__ = [
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "manual_rms_norm",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]


class _RowNormModule(nn.Module):
    __constants__ = ("_centred", "_output", "memory_efficient", "use_1p")
    _centred: bool
    _output: Named
    # Modules pickled by older releases of NVIDIA Apex lack these two.
    memory_efficient = False
    use_1p = False

    if TYPE_CHECKING:  # TorchScript would take these as a promise that they are never None
        weight: Tensor
        bias: Tensor

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float | None,
        elementwise_affine: bool,
        memory_efficient: bool,
        use_1p: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        **is_learnt: bool,
    ) -> None:
        super().__init__()
        self.normalized_shape = torch.Size(as_shape(normalized_shape))
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.memory_efficient, self.use_1p = memory_efficient, use_1p
        for name in is_learnt:
            exists = elementwise_affine and is_learnt[name]
            values = torch.empty(self.normalized_shape, device=device, dtype=dtype) if exists else None
            self.register_parameter(name, None if values is None else nn.Parameter(values))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Make the gain 1 and the bias 0."""
        if self.weight is not None:
            nn.init.constant_(self.weight, 0.0 if self.use_1p else 1.0)
        if (bias := getattr(self, "bias", None)) is not None:
            nn.init.zeros_(bias)

    def extra_repr(self) -> str:
        text = f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"
        if self._centred and self.elementwise_affine and self.bias is None:
            text += ", bias=False"
        return f"{text}, use_1p=True" if self.use_1p else text

    def _normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        shape, eps, centred = self.normalized_shape, self.eps, self._centred
        if torch.jit.is_scripting():
            return row_norm_scriptable(x, weight, bias, list(shape), eps, centred, self.use_1p, self._output)
        else:  # TorchScript leaves this branch uncompiled
            return row_norm(
                x, weight, bias, shape, eps, centred, self._output, self.memory_efficient, self.use_1p, True
            )


class FusedLayerNorm(_RowNormModule):
    """y = (x − mean) / sqrt(variance + eps) · weight + bias, over the trailing dimensions `normalized_shape`.

    The output has the input's dtype, or autocast's. With `memory_efficient`, backward keeps the output and not the
    input. With `use_1p`, the weight starts at 0 and the gain is 1 + weight. With `bias=False`, there is no bias.
    (Ba et al., 2016, arXiv:1607.06450.)
    """

    _centred = True
    _output: Named = "input"

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        bias: bool = True,
        use_1p: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            normalized_shape, eps, elementwise_affine, memory_efficient, use_1p, device, dtype, weight=True, bias=bias
        )

    def forward(self, input: Tensor) -> Tensor:
        if self.elementwise_affine:
            return self._normalise(input, self.weight, self.bias)
        return self._normalise(input, None, None)


class FusedRMSNorm(_RowNormModule):
    """y = x / sqrt(mean(x²) + eps) · weight, with the options of `FusedLayerNorm` and no bias.

    Outside autocast, float32 input with a 16-bit weight gives the weight's dtype, as T5's own layer does.
    `eps=None` is the machine epsilon of float32, or of float64 for float64 input, as in `torch.nn.RMSNorm`.
    (Zhang and Sennrich, 2019, arXiv:1910.07467.)
    """

    _centred = False
    _output: Named = "half weight"

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float | None = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        use_1p: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            normalized_shape, eps, elementwise_affine, memory_efficient, use_1p, device, dtype, weight=True
        )

    def forward(self, input: Tensor) -> Tensor:
        if self.elementwise_affine:
            return self._normalise(input, self.weight, None)
        return self._normalise(input, None, None)


def _mixed_options(options: dict[str, Any]) -> dict[str, Any]:
    if "elementwise_affine" in options:
        if not options["elementwise_affine"]:
            raise RuntimeError(
                "elementwise_affine is False, but a mixed norm takes its output dtype from its weight. "
                "Use FusedLayerNorm or FusedRMSNorm."
            )
        warnings.warn("elementwise_affine has no effect: a mixed norm is always affine.", stacklevel=3)
    return {name: options[name] for name in ("use_1p", "device", "dtype") if name in options}


class MixedFusedLayerNorm(FusedLayerNorm):
    """`FusedLayerNorm`, always affine, with its output in the dtype of the weight. Unknown keywords are ignored."""

    _output: Named = "weight"

    def __init__(self, normalized_shape: Shape, eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: Any):
        super().__init__(normalized_shape, eps, True, memory_efficient, **_mixed_options(kwargs))


class MixedFusedRMSNorm(FusedRMSNorm):
    """`FusedRMSNorm`, always affine, with its output in the dtype of the weight. Unknown keywords are ignored."""

    _output: Named = "weight"

    def __init__(
        self, normalized_shape: Shape, eps: float | None = 1e-5, *, memory_efficient: bool = False, **kwargs: Any
    ):
        super().__init__(normalized_shape, eps, True, memory_efficient, **_mixed_options(kwargs))
