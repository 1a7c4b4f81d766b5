"""The transducer's joint: checks, the PyTorch twin, the choice of path and autograd."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.transducer.cells import (
    Lengths,
    can_read_values,
    check_integers,
    check_offsets,
    check_range,
    find_cells,
    pack,
    valid_cells,
)
from apex._runtime.autograd import use_backward_kernel
from apex._runtime.gate import use_kernel
from apex._runtime.precision import compute_dtype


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
    lengths = _check(f, g, f_len, g_len, ends, rows, dropout)
    shape = (f.shape[0], f.shape[1], g.shape[1], f.shape[2]) if ends is None else (rows, f.shape[2])
    mask = gain = None
    if dropout is not None:
        mask = torch.bernoulli(f.new_empty(shape, dtype=torch.uint8), 1.0 - dropout)
        gain = 1.0 / (1.0 - dropout) if dropout < 1.0 else 0.0
    if f.numel() and g.numel() and 0 not in shape and use_kernel(f, g, *lengths):
        if relu and mask is None:
            mask = f.new_empty(shape, dtype=torch.uint8)
        return _Joint.apply(f, g, lengths, shape, mask, relu, gain), mask
    return joint_torch(f, g, lengths, rows, mask, relu, gain)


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


class _Joint(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        f: Tensor,
        g: Tensor,
        lengths: Lengths,
        shape: tuple[int, ...],
        mask: Tensor | None,
        relu: bool,
        gain: float | None,
    ) -> Tensor:
        from apex._kernels.transducer.joint import forward

        h = f.new_empty(shape, dtype=torch.promote_types(f.dtype, g.dtype))
        forward(f.contiguous(), g.contiguous(), lengths, h, mask, relu, gain)
        ctx.save_for_backward(mask, *lengths)
        ctx.gain, ctx.inputs = gain, ((f.shape, f.dtype), (g.shape, g.dtype))
        return h

    @staticmethod
    def backward(ctx: Any, dh: Tensor) -> Any:
        mask, *saved = ctx.saved_tensors
        lengths = Lengths(*saved)
        (f_shape, f_dtype), (g_shape, g_dtype) = ctx.inputs
        if use_backward_kernel(dh):
            from apex._kernels.transducer.joint import backward

            df, dg = dh.new_empty(f_shape, dtype=f_dtype), dh.new_empty(g_shape, dtype=g_dtype)
            backward(dh.contiguous(), lengths, df, dg, mask, ctx.gain)
        else:
            cells = find_cells(lengths, 0, f_shape[1], g_shape[1], dh.shape[0])
            grad = valid_cells(dh if mask is None else torch.where(mask.bool(), dh, 0.0), cells).float()
            grad = grad if ctx.gain is None else grad * ctx.gain
            df, dg = grad.sum(2).to(f_dtype), grad.sum(1).to(g_dtype)
        return df, dg, None, None, None, None, None


def _check(
    f: Tensor, g: Tensor, f_len: Tensor, g_len: Tensor, ends: Tensor | None, rows: int, dropout: float | None
) -> Lengths:
    if f.dim() != 3 or g.dim() != 3 or f.shape[0] != g.shape[0] or f.shape[2] != g.shape[2]:
        raise RuntimeError(
            f"f has shape {tuple(f.shape)} and g {tuple(g.shape)}, but they must be (B, T, H) and (B, U, H)."
        )
    if not (f.is_floating_point() and g.is_floating_point()) or f.device != g.device:
        raise RuntimeError(
            f"f is {f.dtype} on {f.device} and g {g.dtype} on {g.device}, but must be floating-point, on one device."
        )
    if dropout is not None and not 0.0 <= dropout <= 1.0:
        raise ValueError(f"dropout_prob is {dropout}, but must lie between 0 and 1.")
    batch = (f.shape[0],)
    lengths = Lengths(
        check_integers("f_len", f_len, batch, f),
        check_integers("g_len", g_len, batch, f),
        None if ends is None else check_integers("batch_offset", ends, batch, f),
    )
    if can_read_values(f_len):
        check_range("f_len", f_len, 0, f.shape[1])
        check_range("g_len", g_len, 0, g.shape[1])
        check_offsets(lengths, 0, rows)
    return lengths
