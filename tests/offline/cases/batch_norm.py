import torch

import syncbn
from apex.parallel import SyncBatchNorm

WIDE = ["channel_norm.batch_forward._batch_norm_forward", "channel_norm.batch_backward._batch_norm_backward"]


def run():
    for shape, layout, dtype, options in [
        ((8, 64, 56, 56), torch.contiguous_format, torch.float16, {}),
        ((64, 512, 7, 7), torch.contiguous_format, torch.float32, {"affine": False, "momentum": None}),
        ((8, 64, 7, 7), torch.channels_last, torch.float32, {"fuse_relu": True}),
        ((8, 3, 56, 56), torch.channels_last, torch.bfloat16, {"fuse_relu": True}),
    ]:
        x, z = (torch.empty(shape, dtype=dtype, memory_format=layout, requires_grad=True) for _ in range(2))
        layer = SyncBatchNorm(shape[1], **options)
        layer(x, z if layer.fuse_relu else None).backward(torch.empty_like(x))
    syncbn.welford_parallel(torch.empty(4, 64), torch.empty(4, 64), torch.ones(4, dtype=torch.int32), 1e-5)
