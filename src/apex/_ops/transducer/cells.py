"""The cells (b, t, u) of a batch of utterances: checks of lengths and offsets, and packing in PyTorch operators."""

from typing import NamedTuple

import torch
from torch import Tensor

from apex._runtime.gate import PLAIN_TYPES
from apex._runtime.torch_private import is_plain_eager


class Lengths(NamedTuple):
    """Per utterance. `u_len` counts steps for the joint and labels for the loss. Padded data has no `ends`."""

    f_len: Tensor
    u_len: Tensor
    ends: Tensor | None


class Cells(NamedTuple):
    """An utterance that does not fit the tensors is not `sound`, and has no frames and no steps."""

    frames: Tensor  # (batch, 1, 1), like the next two
    steps: Tensor
    sound: Tensor
    t: Tensor  # (frames, 1)
    u: Tensor  # (steps,)
    valid: Tensor  # (batch, frames, steps)
    rows: Tensor | None  # each cell's row in the packed tensor; one past the last for an invalid cell


def dense_lengths(f_len: Tensor, u_len: Tensor, ends: Tensor | None) -> Lengths:
    """As the kernels take them."""
    return Lengths(f_len.contiguous(), u_len.contiguous(), None if ends is None else ends.contiguous())


def find_cells(lengths: Lengths, extra: int, frames: int, steps: int, rows: int) -> Cells:
    """`extra` is added to `u_len` to give the steps. Nothing here waits for the device."""
    own_frames, own_steps = lengths.f_len.long()[:, None, None], lengths.u_len.long()[:, None, None] + extra
    sound = (own_frames >= 0) & (own_frames <= frames) & (own_steps >= 0) & (own_steps <= steps)
    t, u = torch.arange(frames, device=sound.device)[:, None], torch.arange(steps, device=sound.device)
    valid, row = (t < own_frames) & (u < own_steps), None
    if lengths.ends is not None:
        end = lengths.ends.long()[:, None, None]
        first = torch.cat((torch.zeros_like(end[:1]), end[:-1]))
        sound = sound & (first >= 0) & (first <= end) & (end <= rows) & (end - first == own_frames * own_steps)
        row = torch.where(valid & sound, first + t * own_steps + u, rows)
    return Cells(own_frames * sound, own_steps * sound, sound, t, u, valid & sound, row)


def pack(padded: Tensor, cells: Cells, rows: int, filler: Tensor | float) -> Tensor:
    """The valid cells as `rows` rows, with `filler` in any that no cell claims."""
    assert cells.rows is not None
    packed = padded.new_zeros((rows + 1, padded.shape[-1])) + filler
    return packed.index_put((cells.rows,), padded)[:rows].clone()


def valid_cells(data: Tensor, cells: Cells) -> Tensor:
    """`data`, padded or packed, as (batch, frames, steps, width) with zeros in the invalid cells."""
    if cells.rows is None:
        return torch.where(cells.valid[..., None], data, 0.0)
    return torch.cat((data, data.new_zeros((1, data.shape[1]))))[cells.rows]


def check_integers(name: str, tensor: Tensor, shape: tuple[int, ...], data: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise RuntimeError(f"{name} is {found}, but must be an int32 or int64 tensor.")
    if tensor.shape != shape:
        raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, but must have shape {shape}.")
    if tensor.device != data.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but the data is on {data.device}. Move it there.")


def can_read_values(tensor: Tensor) -> bool:
    """Whether looking at the values neither waits for a GPU nor breaks a trace."""
    return is_plain_eager() and type(tensor) in PLAIN_TYPES and tensor.is_cpu


def check_range(name: str, values: Tensor, least: int, most: int) -> None:
    wrong = values[(values < least) | (values > most)]
    if wrong.numel():
        raise RuntimeError(f"{name} holds {int(wrong[0])}, but must lie between {least} and {most} for these tensors.")


def check_offsets(lengths: Lengths, extra: int, rows: int) -> None:
    if lengths.ends is None:
        return
    ends = (lengths.f_len.long() * (lengths.u_len.long() + extra)).cumsum(0)
    if not torch.equal(lengths.ends.long(), ends):
        raise RuntimeError(
            f"batch_offset is {lengths.ends.tolist()}, but the inclusive running sum of the utterances' cells is "
            f"{ends.tolist()}."
        )
    if ends.numel() and ends[-1] > rows:
        raise RuntimeError(f"batch_offset ends at {int(ends[-1])}, but the packed tensor has {rows} rows.")
