"""Which devices multiply 8-bit floats, in which formats, and the product itself."""

from typing import NamedTuple

import torch
from torch import Tensor

from apex._runtime.precision import autocast_off
from apex._runtime.torch_private import constant_when_compiled
from apex._runtime.torch_private.operators import scaled_mm

MULTIPLE = 16  # of every size but the rows of a product's left operand


class Format(NamedTuple):
    dtype: torch.dtype
    step: int  # scales are powers of 2**step. Coarser ones change less often, which spares the kernels a second pass


class Scaled(NamedTuple):
    """It stands for `values * scale`. The scale is one number, or a column."""

    values: Tensor
    scale: Tensor


@constant_when_compiled
def has_products(device: torch.device) -> bool:
    if device.type != "cuda" or scaled_mm is None:
        return False
    if torch.version.hip:
        return _architecture(device).startswith(("gfx94", "gfx95", "gfx12"))
    return torch.cuda.get_device_capability(device) >= (8, 9)


def format_for(device: torch.device, is_gradient: bool) -> Format:
    if _lacks_minus_zero(device):
        return Format(torch.float8_e5m2fnuz, 4) if is_gradient else Format(torch.float8_e4m3fnuz, 1)
    return Format(torch.float8_e5m2, 4) if is_gradient else Format(torch.float8_e4m3fn, 1)


def product(left: Scaled, right: Scaled, dtype: torch.dtype, bias: Tensor | None = None, fast: bool = False) -> Tensor:
    """left·rightᵀ + bias. A `fast` sum errs by 10⁻³ and not 10⁻⁴."""
    a, b, is_by_row = left.values, right.values.t(), left.scale.dim() > 0
    scales = left.scale, right.scale.t() if is_by_row else right.scale
    if not (has_products(a.device) and a.numel() and b.numel()):
        with autocast_off(a):
            result = torch.mm(a.float(), b.float()) * (scales[0] * scales[1])
    elif is_by_row and dtype != torch.bfloat16:  # which is all that some releases and devices give
        one = left.scale.new_ones(())
        result = scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=fast) * (scales[0] * scales[1])
    elif dtype.itemsize > 2 or (bias is not None and bias.storage_offset() % 8):  # cuBLAS refuses such a bias
        result = scaled_mm(a, b, *scales, out_dtype=dtype if is_by_row else torch.float32, use_fast_accum=fast)
    else:
        bias = None if bias is None else bias.to(dtype).contiguous()
        return scaled_mm(a, b, *scales, bias, out_dtype=dtype, use_fast_accum=fast)
    return (result if bias is None else result + bias).to(dtype)


@constant_when_compiled
def _lacks_minus_zero(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.version.hip) and _architecture(device).startswith("gfx94")


def _architecture(device: torch.device) -> str:
    return torch.cuda.get_device_properties(device).gcnArchName
