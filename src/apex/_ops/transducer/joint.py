"""The transducer's joint as an operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.transducer.cells import (
    Lengths,
    can_read_values,
    check_integers,
    check_offsets,
    check_range,
    dense_lengths,
    find_cells,
    pack,
    valid_cells,
)
from apex._runtime.operation import Operation, Results
from apex._runtime.precision import compute_dtype


class TransducerJoint(Operation):
    """From (f, g, f_len, g_len, ends, rows, relu, dropout): the joint and its mask.

    The sizes and dtypes of f and g join the options, since backward needs no more of them.
    """

    name, tensors, differentiable, shown, is_random = "transducer_joint", 5, 2, 2, True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        f, g = torch.stack((x, x.flip(0), x / 2), 1), torch.stack((x.flip(1), x.flip(0, 1)), 1) / 3
        numbers = torch.arange(x.shape[0], device=x.device)
        return f, g, 3 - numbers % 3, 2 - numbers % 2, None, 0, True, None

    def check(self, f: Tensor, g: Tensor, f_len: Tensor, g_len: Tensor, ends: Any, *options: Any) -> tuple[Any, ...]:
        dropout = options[2]
        if f.dim() != 3 or g.dim() != 3 or f.shape[0] != g.shape[0] or f.shape[2] != g.shape[2]:
            raise RuntimeError(
                f"f has shape {tuple(f.shape)} and g {tuple(g.shape)}, but they must be (B, T, H) and (B, U, H)."
            )
        if not (f.is_floating_point() and g.is_floating_point()) or f.device != g.device:
            raise RuntimeError(
                f"f is {f.dtype} on {f.device} and g {g.dtype} on {g.device}, "
                "but must be floating-point, on one device."
            )
        if dropout is not None and not 0.0 <= dropout <= 1.0:
            raise ValueError(f"dropout_prob is {dropout}, but must lie between 0 and 1.")
        check_integers("f_len", f_len, (f.shape[0],), f)
        check_integers("g_len", g_len, (f.shape[0],), f)
        if ends is not None:
            check_integers("batch_offset", ends, (f.shape[0],), f)
        return *options, f.shape[1], g.shape[1], f.dtype, g.dtype

    def suits_kernels(self, *arguments: Any) -> bool:
        f, g, _, _, ends, rows = arguments[:6]
        return f.numel() > 0 and g.numel() > 0 and (ends is None or rows > 0)

    def kept(self, tensors: Sequence[Any], results: Results, options: tuple[Any, ...]) -> Results:
        return results[1], *tensors[2:]

    def twin(self, f: Tensor, g: Tensor, f_len: Tensor, g_len: Tensor, ends: Any, *options: Any) -> Results:
        rows, relu, dropout = options[:3]
        survivors = _survivors(f, _shape(f, g, ends, rows), dropout)
        return joint_torch(f, g, Lengths(f_len, g_len, ends), rows, survivors, relu, _gain(dropout))

    def forward(
        self,
        f: Tensor,
        g: Tensor,
        f_len: Tensor,
        g_len: Tensor,
        ends: Tensor | None,
        rows: int,
        relu: bool,
        dropout: float | None,
        frames: int,
        steps: int,
        f_dtype: torch.dtype,
        g_dtype: torch.dtype,
    ) -> Results:
        import apex._kernels.transducer.joint as kernels

        shape = _shape(f, g, ends, rows)
        mask = f.new_empty(shape, dtype=torch.uint8) if relu and dropout is None else _survivors(f, shape, dropout)
        h = f.new_empty(shape, dtype=torch.promote_types(f_dtype, g_dtype))
        kernels.forward(
            f.contiguous(), g.contiguous(), dense_lengths(f_len, g_len, ends), h, mask, relu, _gain(dropout)
        )
        return h, mask

    def forward_shapes(self, f: Tensor, g: Tensor, *others: Any) -> Results:
        ends, rows, relu, dropout = others[2:6]
        h = f.new_empty(_shape(f, g, ends, rows), dtype=torch.promote_types(f.dtype, g.dtype))
        return h, torch.empty_like(h, dtype=torch.uint8) if relu or dropout is not None else None

    def backward(
        self,
        dh: Tensor,
        mask: Tensor | None,
        f_len: Tensor,
        g_len: Tensor,
        ends: Tensor | None,
        rows: int,
        relu: bool,
        dropout: float | None,
        frames: int,
        steps: int,
        f_dtype: torch.dtype,
        g_dtype: torch.dtype,
        wanted: Sequence[bool],
    ) -> Results:
        import apex._kernels.transducer.joint as kernels

        df, dg = self.backward_shapes(dh, mask, f_len, frames, steps, f_dtype, g_dtype, wanted)
        kernels.backward(dh.contiguous(), dense_lengths(f_len, g_len, ends), df, dg, mask, _gain(dropout))
        return df, dg

    def backward_shapes(self, dh: Tensor, mask: Any, f_len: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        (frames, steps, f_dtype, g_dtype, _), batch, width = others[-5:], f_len.shape[0], dh.shape[-1]
        return dh.new_empty((batch, frames, width), dtype=f_dtype), dh.new_empty((batch, steps, width), dtype=g_dtype)

    def backward_twin(self, dh: Tensor, mask: Any, f_len: Tensor, g_len: Tensor, ends: Any, *options: Any) -> Results:
        _, _, dropout, frames, steps, f_dtype, g_dtype = options
        cells = find_cells(Lengths(f_len, g_len, ends), 0, frames, steps, dh.shape[0])
        grad = valid_cells(dh if mask is None else torch.where(mask.bool(), dh, 0.0), cells).float()
        grad = grad if (gain := _gain(dropout)) is None else grad * gain
        return grad.sum(2).to(f_dtype), grad.sum(1).to(g_dtype)


TRANSDUCER_JOINT = TransducerJoint()


def transducer_joint(
    f: Tensor,
    g: Tensor,
    f_len: Tensor,
    g_len: Tensor,
    ends: Tensor | None,
    rows: int,
    relu: bool,
    dropout: float | None,
) -> tuple[Tensor, Tensor | None]:
    """The joint, packed into `rows` rows if there are `ends`; and a uint8 mask of what passed ReLU and dropout."""
    arguments = (f, g, f_len, g_len, ends, rows, relu, dropout)
    route = TRANSDUCER_JOINT.route(arguments)
    if can_read_values(f_len):
        check_range("f_len", f_len, 0, f.shape[1])
        check_range("g_len", g_len, 0, g.shape[1])
        check_offsets(Lengths(f_len, g_len, ends), 0, rows)
    h, mask = TRANSDUCER_JOINT.outputs(arguments, route)
    return h, mask


def joint_torch(
    f: Tensor, g: Tensor, lengths: Lengths, rows: int, survivors: Tensor | None, relu: bool, gain: float | None
) -> tuple[Tensor, Tensor | None]:
    """Differentiable to any order, and traceable."""
    cells, dtype = find_cells(lengths, 0, f.shape[1], g.shape[1], rows), compute_dtype(f, g)
    h = f.to(dtype)[:, :, None] + g.to(dtype)[:, None]
    if lengths.ends is not None:
        h = pack(h, cells, rows, torch.where(cells.sound.all(), -1.0, float("nan")))
        valid = pack(cells.valid[..., None], cells, rows, False)
    else:
        valid = cells.valid[..., None]
        h = torch.where(valid, h, torch.where(cells.sound[..., None], -1.0, float("nan")))
    passed = None if survivors is None else survivors.bool()
    if relu:
        passed = ~(h <= 0) if passed is None else passed & ~(h <= 0)  # NaN passes
    if passed is not None:
        h = torch.where(valid, torch.where(passed, h if gain is None else h * gain, 0.0), h)
    return h.to(torch.promote_types(f.dtype, g.dtype)).contiguous(), None if passed is None else passed.to(torch.uint8)


def _shape(f: Tensor, g: Tensor, ends: Tensor | None, rows: int) -> tuple[int, ...]:
    return (f.shape[0], f.shape[1], g.shape[1], f.shape[2]) if ends is None else (rows, f.shape[2])


def _survivors(f: Tensor, shape: tuple[int, ...], dropout: float | None) -> Tensor | None:
    return None if dropout is None else torch.bernoulli(f.new_empty(shape, dtype=torch.uint8), 1.0 - dropout)


def _gain(dropout: float | None) -> float | None:
    return None if dropout is None else 1.0 / (1.0 - dropout) if dropout < 1.0 else 0.0
