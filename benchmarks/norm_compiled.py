#!/usr/bin/env python3
"""A block under torch.compile, with our norm and with PyTorch's: forward and backward on a GPU."""

from torch import nn

from apex.normalization import FusedLayerNorm, FusedRMSNorm
from speed import BF16, both_ways, measure, randn

for ours, theirs in ((FusedLayerNorm, nn.LayerNorm), (FusedRMSNorm, nn.RMSNorm)):
    for kind in (ours, theirs):
        block = nn.Sequential(kind(1024, eps=1e-5), nn.Linear(1024, 1024), nn.GELU(), kind(1024, eps=1e-5))
        block.to("cuda", BF16)
        print(kind.__name__, measure(both_ways(block, randn(32768, 1024), *block.parameters(), impl="compile")))
