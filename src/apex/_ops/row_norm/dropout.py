"""Dropout that keeps a seed in the place of a mask.

Philox would take longer than the memory traffic of the norm around it. So an element is kept if a short hash of its
column reaches a threshold. The hash has two 32-bit keys, which are hashes of the row, with the seed as their keys.
"""

import math

import torch
from torch import Tensor

_LOW = 2**32 - 1


def check_dropout(dropout: float) -> None:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout is {dropout}, but a probability lies between 0 and 1.")


def draw_seed(device: torch.device) -> Tensor:
    """From PyTorch's generator and on the device, so checkpointing repeats it and a CUDA graph does not."""
    return torch.randint(2**32, (2,), device=device)


def seeded_dropout(x: Tensor, seed: Tensor, shape: tuple[int, ...], dropout: float) -> Tensor:
    """What the kernels make of `x`, whose rows have `shape`."""
    rows = torch.arange(math.prod(x.shape[: -len(shape)]), device=x.device)[:, None]
    first = _hash(rows & _LOW, seed[0], seed[1])
    first = first ^ (first >> 15)
    second = _hash(first, seed[1], seed[0])
    bits = _hash(torch.arange(math.prod(shape), device=x.device), first, second ^ (second >> 15))
    is_kept = bits >= 2 * min(int(dropout * 2**31), 2**31 - 1)
    return x * is_kept.view(x.shape) * (1 / (1 - dropout) if dropout < 1 else 0.0)


def _hash(counter: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Its high bits are well mixed. The multipliers are below 2³¹, so that no product overflows int64."""
    bits = (counter ^ first) * 0x21F0AAAD & _LOW
    return (bits ^ (bits >> 15) ^ second) * 0x735A2D97 & _LOW
