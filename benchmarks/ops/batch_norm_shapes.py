"""SyncBatchNorm in one process beside torch.nn's layers, forward and backward.

Times are microseconds, as in speed.py. The floor is two passes each way at the card's copy bandwidth.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from apex.parallel import SyncBatchNorm
from benchmarks.harness.results import Figures, Results, record
from benchmarks.harness.timing import both_ways, copy_bandwidth, measure
from benchmarks.ops.side_by_side import Steps, over_floor, side_by_side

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
    return f"{' '.join(map(str, shape))} {str(dtype)[6:]}" + (" channels-last" if layout == "channels_last" else "")


def build(impl: str, shape: tuple[int, ...], layout: str, dtype: torch.dtype) -> tuple[Callable[[], Any], int]:
    x = torch.randn(shape, device="cuda", dtype=dtype).contiguous(memory_format=getattr(torch, layout))
    peer = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(shape), nn.BatchNorm1d)
    layer = (SyncBatchNorm if impl == "apex" else peer)(shape[1]).cuda()
    return both_ways(layer, x, *layer.parameters()), 8 * x.nbytes


def times(steps: Steps) -> Figures:
    return {impl: measure(step) for impl, step in steps.items()}


def main(results: Results) -> None:
    bandwidth, cases = copy_bandwidth(results), results.chosen({name_of(*case): (build, *case) for case in CASES})
    for name, figures in side_by_side(cases, ["apex", "torch"], times):
        results.add(name, over_floor(figures, bandwidth))


if __name__ == "__main__":
    record(main)
