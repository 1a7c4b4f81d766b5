import torch

from apex.normalization import FusedLayerNorm, FusedRMSNorm

WIDE = [
    "row_norm.forward._row_norm_forward",
    "row_norm.forward._row_norm_forward_wide",
    "row_norm.backward._row_norm_backward",
    "row_norm.backward._row_norm_sums",
    "row_norm.wide_backward._row_norm_backward_wide",
]


def run():
    for norm in (
        FusedLayerNorm(1000),
        FusedRMSNorm(64, memory_efficient=True, use_1p=True),
        FusedLayerNorm(768, elementwise_affine=False),
        FusedLayerNorm(40000),
        FusedLayerNorm(1001, memory_efficient=True),
        FusedRMSNorm(40001),
    ):
        x = torch.randn(3, *norm.normalized_shape, dtype=torch.bfloat16, requires_grad=True)
        norm.bfloat16()(x).sum().backward()
    for norm in FusedRMSNorm(32768), FusedLayerNorm(16000):
        norm.bfloat16()(torch.randn(16, *norm.normalized_shape, dtype=torch.bfloat16)).sum().backward()
    FusedLayerNorm(40001)(torch.randn(1, 40001)).sum().backward()  # a row that several programs share
    with torch.autocast("cpu"):
        FusedLayerNorm(1024)(torch.randn(3, 1024)).sum().backward()
