import torch

from apex.contrib.group_norm import GroupNorm

WIDE = [
    "channel_norm.statistics._channel_moments",
    "channel_norm.group_forward._group_norm_forward",
    "channel_norm.group_backward._group_norm_backward",
]


def run():
    for shape, layout, dtype, options in [
        ((4, 320, 64, 64), torch.channels_last, torch.bfloat16, {"act": "silu"}),
        ((2, 1280, 8, 8), torch.channels_last, torch.float16, {"act": "silu"}),
        ((2, 320, 64, 64), torch.contiguous_format, torch.bfloat16, {"act": "silu"}),
        ((1, 128, 256, 256), torch.contiguous_format, torch.float32, {"affine": False}),
    ]:
        x = torch.empty(shape, dtype=dtype, memory_format=layout, requires_grad=True)
        GroupNorm(32, shape[1], **options)(x).backward(torch.empty_like(x))
