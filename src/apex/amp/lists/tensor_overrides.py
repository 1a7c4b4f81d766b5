"""Names in `torch.Tensor`, by the dtype of their arguments under O1: float16, float32, or the widest."""

import torch

MODULE = torch.Tensor

FP16_FUNCS = ["__matmul__", "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "matmul", "mm", "mv"]
FP32_FUNCS = [
    "__pow__",
    "acos",
    "asin",
    "cosh",
    "cpu",
    "cumprod",
    "cumsum",
    "dist",
    "erfinv",
    "exp",
    "expm1",
    "log",
    "log10",
    "log2",
    "norm",
    "pow",
    "prod",
    "reciprocal",
    "renorm",
    "rsqrt",
    "sinh",
    "std",
    "sum",
    "tan",
    "var",
]
CASTS = [
    "__add__",
    "__mul__",
    "__sub__",
    "__truediv__",
    "add",
    "addcdiv",
    "addcmul",
    "atan2",
    "cross",
    "div",
    "dot",
    "eq",
    "equal",
    "ge",
    "gt",
    "le",
    "lt",
    "mul",
    "ne",
]
