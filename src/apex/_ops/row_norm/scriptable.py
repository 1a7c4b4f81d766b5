"""The twin in the subset of Python that `torch.jit.script` compiles."""

import torch
import torch.nn.functional as F
from torch import Tensor


def row_norm_scriptable(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: list[int],
    eps: float | None,
    centred: bool,
    one_plus: bool,
    output: str,
) -> Tensor:
    dtype = x.dtype
    work = torch.float64 if dtype == torch.float64 else torch.float32
    if eps is None:
        if centred:
            raise TypeError("eps is None, which only an RMS norm takes. Give a layer norm a number, such as 1e-5.")
        eps = 2.0**-52 if work == torch.float64 else 2.0**-23  # TorchScript has no finfo
    if weight is not None:
        is_half = weight.dtype == torch.float16 or weight.dtype == torch.bfloat16
        if output == "weight" or (output == "half weight" and dtype == torch.float32 and is_half):
            dtype = weight.dtype
        weight = weight.to(work) + 1 if one_plus else weight.to(work)
    if bias is not None:
        bias = bias.to(work)
    if centred:
        return F.layer_norm(x.to(work), shape, weight, bias, eps).to(dtype)
    x = x.to(work).contiguous()
    x = x * ((x * x).mean([-1 - i for i in range(len(shape))], keepdim=True) + eps).rsqrt()
    if weight is not None:
        x = x * weight
    return x.to(dtype)
