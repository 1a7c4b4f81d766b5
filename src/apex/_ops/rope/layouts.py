"""The ways in which tokens are arranged, and the checks of their tables."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._runtime.gate import PLAIN_TYPES
from apex._runtime.torch_private import is_plain_eager


class Layout(NamedTuple):
    """`tables` are cos, sin, the boundaries of packed sequences and None.

    For an image they are cos and sin by row, then by column. Where sin is None, cos holds angles.
    """

    kind: str
    tables: tuple[Any, ...]
    transposed: bool = False  # the output's first two dimensions are swapped in memory
    image_size: tuple[int, int] = (0, 0)


def sequences(x: Tensor, cos: Tensor, sin: Tensor | None, transposed: bool) -> Layout:
    """`x` is (sequence, batch, heads, features)."""
    if not torch.jit.is_tracing():  # sizes are tensors there
        _check_input(x, 4, "(sequence, batch, heads, features)")
        _check_table(x, cos, "freqs" if sin is None else "cos", x.shape[0])
        if sin is not None:
            _check_table(x, sin, "sin", x.shape[0])
            if sin.shape != cos.shape:
                raise RuntimeError(f"sin has shape {tuple(sin.shape)}, but cos {tuple(cos.shape)}.")
    return Layout("sequences", (_constant(cos), None if sin is None else _constant(sin), None, None), bool(transposed))


def packed(x: Tensor, bounds: Tensor, angles: Tensor) -> Layout:
    """`x` is (tokens, heads, features): sequences laid end to end."""
    if not torch.jit.is_tracing():
        _check_input(x, 3, "(tokens, heads, features)")
        _check_table(x, angles, "freqs", None)
        _check_device(x, bounds, "cu_seqlens")
        if bounds.dim() != 1 or bounds.numel() == 0 or bounds.dtype not in (torch.int32, torch.int64):
            raise RuntimeError(
                f"cu_seqlens has shape {tuple(bounds.shape)} and dtype {bounds.dtype}, "
                "but must be an int32 vector of the sequences' boundaries, starting at 0."
            )
        if bounds.is_cpu and type(bounds) in PLAIN_TYPES and is_plain_eager():  # elsewhere, reading them would stall
            _check_bounds(bounds, x.shape[0], angles.shape[0])
    return Layout("packed", (_constant(angles), None, bounds, None))


def image(x: Tensor, height: int, width: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Layout:
    """`x` is (batch, height·width, heads, features), row by row."""
    tables = (cos_h, sin_h, cos_w, sin_w)
    if not torch.jit.is_tracing():
        _check_input(x, 4, "(batch, img_h * img_w, heads, features)")
        if height < 0 or x.shape[1] != height * width:
            raise RuntimeError(f"the input has {x.shape[1]} tokens, but img_h is {height} and img_w {width}.")
        if x.shape[3] % 4:
            raise RuntimeError(f"the input has {x.shape[3]} features, but the 2-D form needs a multiple of 4.")
        for name, table, least in zip(("cos_h", "sin_h", "cos_w", "sin_w"), tables, (height, height, width, width)):
            _check_device(x, table, name)
            shape, half = table.shape, x.shape[3] // 2
            if len(shape) != 4 or shape[1] < least or (shape[0], shape[2], shape[3]) != (1, 1, half):
                raise RuntimeError(f"{name} has shape {tuple(shape)}, but must be (1, {least} or more, 1, {half}).")
    return Layout("image", tuple([_constant(table) for table in tables]), False, (height, width))


def _constant(table: Tensor) -> Tensor:
    return table.detach() if table.requires_grad else table


def _check_input(x: Tensor, rank: int, dimensions: str) -> None:
    if x.dim() != rank or not x.is_floating_point():
        raise RuntimeError(
            f"the input has shape {tuple(x.shape)} and dtype {x.dtype}, but must be floating-point {dimensions}."
        )


def _check_device(x: Tensor, table: Tensor, name: str) -> None:
    if table.device != x.device:
        raise RuntimeError(f"{name} is on {table.device}, but the input on {x.device}. Move it there.")


def _check_table(x: Tensor, table: Tensor, name: str, length: int | None) -> None:
    _check_device(x, table, name)
    shape = table.shape
    if len(shape) != 4 or (shape[1], shape[2]) != (1, 1) or (length is not None and shape[0] != length):
        raise RuntimeError(
            f"{name} has shape {tuple(shape)}, but must be ({'positions' if length is None else length}, 1, 1, r)."
        )
    if shape[3] % 2 or shape[3] > x.shape[-1]:
        raise RuntimeError(f"{name} has {shape[3]} features, but must have an even number, at most {x.shape[-1]}.")


def _check_bounds(bounds: Tensor, tokens: int, positions: int) -> None:
    lengths = bounds.diff()
    if bounds[0] != 0 or bounds[-1] > tokens or (lengths < 0).any():
        raise RuntimeError(f"cu_seqlens is {bounds}, but must rise from 0 to at most the input's {tokens} tokens.")
    if (lengths > positions).any():
        raise RuntimeError(f"freqs has {positions} positions, but the longest sequence {int(lengths.max())} tokens.")
