import torch

from apex.nn import AddLayerNorm, AddRMSNorm, RMSNorm

WIDE = [
    "row_norm.add._add_row_norm_forward",
    "row_norm.add._add_row_norm_backward",
    "row_norm.gated._gated_row_norm_forward",
    "row_norm.gated._gated_row_norm_backward",
]


def leaf(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def run():
    for outputs in (
        AddRMSNorm(2048).bfloat16()(leaf(3, 2048), leaf(3, 2048)),
        AddRMSNorm(128, zero_centered=True).bfloat16()(leaf(3, 128)),
        AddLayerNorm(768, dropout=0.1, output_dtype="input")(leaf(3, 768), leaf(3, 768, dtype=torch.float32)),
        AddLayerNorm(1024, dropout=0.1).bfloat16()(leaf(3, 1024), leaf(3, 1024), leaf(1024))[:1],
        AddLayerNorm(1024).bfloat16()(leaf(3, 1024), None, leaf(1024))[1:],
        [RMSNorm(128).bfloat16()(leaf(3, 128), leaf(3, 128))],
        [RMSNorm(1024, gate_first=True, group_size=512).bfloat16()(leaf(3, 1024), leaf(3, 2056)[:, :1024])],
        [RMSNorm(1024, group_size=256).bfloat16()(leaf(3, 1024))],
    ):
        sum(output.sum() for output in outputs).backward()
