"""A dropout mask that is a hash of the seed, the row and the column, so that backward can make it again.

`_ops/row_norm/dropout.py` has its twin, and explains it.
"""

import triton
import triton.language as tl


@triton.jit
def _hash(counter: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    bits = (counter ^ first) * 0x21F0AAAD
    return (bits ^ (bits >> 15) ^ second) * 0x735A2D97


@triton.jit
def load_seed(seed: tl.tensor) -> tl.tuple:
    return tl.load(seed).to(tl.uint32), tl.load(seed + 1).to(tl.uint32)


@triton.jit
def keys_of(row: tl.tensor, seed: tl.tuple) -> tl.tuple:
    first = _hash(row.to(tl.uint32), seed[0], seed[1])
    first ^= first >> 15
    second = _hash(first, seed[1], seed[0])
    return first, second ^ (second >> 15)


@triton.jit
def factors(columns: tl.tensor, keys: tl.tuple, threshold: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`scale` where an element is kept, and otherwise 0."""
    bits = _hash(tl.cast(columns, tl.uint32), keys[0], keys[1])
    return tl.where(bits >= threshold.to(tl.uint32) << 1, scale, 0.0)


def threshold_and_scale(dropout: float) -> tuple[int, float]:
    """The threshold is halved, to fit a signed argument."""
    return min(int(dropout * 2**31), 2**31 - 1), 1 / (1 - dropout) if dropout < 1 else 0.0
