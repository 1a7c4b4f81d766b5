"""SyncBatchNorm in one process beside torch.nn's layers, forward and backward.

    python -m benchmarks.ops.batch_norm_shapes [REGEX]

Prints microseconds, as device / loop. The floor is two passes each way at the card's copy bandwidth.
"""

import re
import sys

import torch
from torch import nn

from apex.parallel import SyncBatchNorm
from benchmarks.harness.timing import both_ways, measure

RESNET_50 = [(64, 112), (64, 56), (256, 56), (128, 56), (128, 28), (512, 28), (256, 28), (256, 14), (1024, 14)]
RESNET_50 += [(512, 14), (512, 7), (2048, 7)]
IMAGES = [(256, channels, side, side) for channels, side in RESNET_50]
IMAGES += [(32, 256, 56, 56), (32, 1024, 14, 14), (2, 256, 200, 304), (8, 256, 129, 129), (16, 728, 33, 33)]
IMAGES += [(128, 3, 224, 224), (128, 24, 75, 75), (63, 65, 57, 57)]
OTHERS = [(65536, 1024), (4096, 4096), (512, 32768), (4194304, 4), (100001, 257), (64, 512, 1000), (2, 32, 96, 96, 96)]

CASES = [(shape, layout, torch.float16) for shape in IMAGES for layout in ("contiguous_format", "channels_last")]
CASES += [(shape, "contiguous_format", torch.float16) for shape in OTHERS]
CASES += [
    ((128, 256, 28, 28), layout, dtype)
    for dtype in (torch.bfloat16, torch.float32)
    for layout in ("contiguous_format", "channels_last")
]


def name_of(shape, layout, dtype):
    return f"{'×'.join(map(str, shape))} {str(dtype)[6:]}" + (" channels-last" if layout == "channels_last" else "")


def steps(shape, layout, dtype):
    """Ours, and PyTorch's."""
    x = torch.randn(shape, device="cuda", dtype=dtype).contiguous(memory_format=getattr(torch, layout))
    peer = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(shape), nn.BatchNorm1d)
    layers = [kind(shape[1]).cuda() for kind in (SyncBatchNorm, peer)]
    return [both_ways(layer, x, *layer.parameters()) for layer in layers]


def main(pattern=""):
    source, target = torch.empty(2, 2**30, device="cuda", dtype=torch.uint8)
    bandwidth = 2 * source.numel() / measure(lambda: target.copy_(source))["gpu"]
    print("| case | floor | Reapex | PyTorch |\n|---|--:|--:|--:|")
    for shape, layout, dtype in CASES:
        if re.search(pattern, name := name_of(shape, layout, dtype)):
            floor = 8 * torch.Size(shape).numel() * dtype.itemsize / bandwidth
            times = [f"{row['gpu']:,.0f} / {row['loop']:,.0f}" for row in map(measure, steps(shape, layout, dtype))]
            print(f"| {name} | {floor:,.0f} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
