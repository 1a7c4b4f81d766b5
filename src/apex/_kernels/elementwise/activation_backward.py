"""The gradient through a dense layer's activation, and its column sums for the bias, in one pass."""

import itertools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from apex._kernels.column_sums import column_sums
from apex._kernels.elementwise.activations import activate
from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv, multiprocessors, next_power_of_2


@triton.jit
def _through(grad: tl.tensor, kept: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`kept` is the activation's output, except for GELU, where it is the input."""
    if ACTIVATION == "sigmoid":
        result = grad * kept * (1 - kept)
    elif ACTIVATION == "relu":
        result = activate(kept, grad, "relu")[1]
    else:
        result = activate(kept, grad, "gelu_tanh")[1]
    return result


@Launcher
@triton.jit(do_not_specialize=["rows", "share_start", "share_stride"])
def _activation_backward(
    dy: tl.tensor,
    kept: tl.tensor,
    dz: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    share_start: tl.tensor,
    share_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    width = width // ALIGN * ALIGN  # tells the compiler how wide an access may be
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(tl.program_id(1), (rows - 1) // ROWS + 1, tl.num_programs(1)):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        mask = (row < rows) & (columns[None, :] < width)
        at = row * width + columns[None, :]
        grad = tl.load(dy + at, mask, other=0.0).to(tl.float32)
        if kept is not None:
            grad = _through(grad, tl.load(kept + at, mask, other=0.0).to(tl.float32), ACTIVATION)
            tl.store(dz + at, grad, mask)
        total += grad
    if shares is not None:
        share = shares + tl.program_id(1).to(tl.int64) * share_stride + share_start
        tl.store(share + columns, tl.sum(total, 0), columns < width)


class Tiling(NamedTuple):
    rows: int
    block: int
    warps: int


def tiling(width: int) -> Tiling:
    """Rows that are not a multiple of 16 bytes take an address per element, so their tiles are smaller."""
    block = min(64, next_power_of_2(width))
    return Tiling(min(512, (1024 if width % 8 else 2048) // block), block, 4)


def row_programs(rows: int, bands: int, processors: int) -> int:
    """How many programs divide the rows between them, when the narrowest layer has `bands` blocks of columns.

    Enough to fill the GPU, but with 64 rows each, so that their partial sums stay a small part of the traffic.
    """
    return min(cdiv(rows, 64), cdiv(8 * processors, bands))


def _plan(widths: tuple[int, ...]) -> tuple[int, list[tuple[int, int, dict[str, int]]]]:
    """The fewest bands of any layer, and for each layer its bands, its start in a share, and its constants."""
    layers = []
    for width, start in zip(widths, itertools.accumulate(widths, initial=0)):
        rows, block, warps = tiling(width)
        constants = {"ALIGN": math.gcd(width, 8), "ROWS": rows, "BLOCK": block, "num_warps": warps}
        layers.append((cdiv(width, block), start, constants))
    return min(layer[0] for layer in layers), layers


class ActivationBackward:
    """Serves one backward pass through a stack. The layers share a table of partial sums, which is added up once."""

    def __init__(self, dy: torch.Tensor, widths: tuple[int, ...]) -> None:
        self._device, self._dtype, self._rows, self._widths = dy.device, dy.dtype, dy.shape[0], widths
        bands, self._layers = _plan(widths)
        self._programs = row_programs(self._rows, bands, multiprocessors(self._device))
        self._stride = sum(widths)
        self._shares: torch.Tensor | None = None

    def through(
        self, layer: int, dy: torch.Tensor, kept: torch.Tensor | None, activation: str, bias: bool
    ) -> torch.Tensor:
        """The gradient before the activation. Only the last layer's `dy` is the caller's: others are overwritten."""
        if kept is None and not bias:
            return dy
        dz = dy = dy.contiguous()
        if kept is not None:
            kept = kept.contiguous()
            if layer == len(self._widths) - 1:
                dz = torch.empty_like(dy)
        if bias and self._shares is None:
            self._shares = torch.empty((1, self._programs, self._stride), dtype=torch.float32, device=self._device)
        bands, start, constants = self._layers[layer]
        _activation_backward(
            self._device,
            (bands, self._programs),
            *(dy, kept, dz, self._shares if bias else None, self._rows, self._widths[layer], start, self._stride),
            ACTIVATION=activation,
            **constants,
        )
        return dz

    def bias_gradients(self) -> tuple[torch.Tensor | None, ...]:
        """One per layer. Those that `through` was not asked for mean nothing."""
        if self._shares is None:
            return (None,) * len(self._widths)
        sums = torch.empty(self._stride, dtype=self._dtype, device=self._device)
        column_sums(self._shares, sums)
        return sums.split_with_sizes(self._widths)
