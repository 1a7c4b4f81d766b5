"""The two passes of packed attention, for callers who keep one tensor between them: the record.

Where flash attention runs, the record is its results as int32 words. Elsewhere backward repeats forward, and the record
is the generator's state as bytes. Either way its length tells whether there was dropout, so no pass waits for a GPU.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from apex._ops.attention.packed import check_packed, is_all_zero, known_lengths, narrowed, packed_attention, widened
from apex._ops.attention.packed_flash import PACKED_ATTENTION
from apex._runtime.draws import drawing_from, generator_of
from apex._runtime.gate import use_kernel
from apex._runtime.operands import check_alike
from apex._runtime.precision import autocast_off
from apex._runtime.upload import is_capturing

# Of the output, the offsets, log Σ exp, the seed and the position: an order in which each is aligned.
_ORDER = (0, 3, 4, 2, 1)


def forward(
    qkv: Tensor, offsets: Tensor, dropout: float, longest: int, generator: torch.Generator | None
) -> list[Tensor]:
    """The output and the record. Dropout draws from `generator`, or else from PyTorch's."""
    check_packed(qkv, offsets, dropout)
    if dropout and generator is not None and generator is not generator_of(qkv.device):
        with drawing_from(_generator_outside_graphs(qkv.device), generator.get_state()) as drawn:
            results = forward(qkv, offsets, dropout, longest, None)
            generator.set_state(drawn.get_state())
        return results
    wide = widened(qkv.detach()).requires_grad_()
    if is_all_zero(qkv, offsets, dropout) or not _has_flash(wide, dropout):
        record = (
            _generator_outside_graphs(qkv.device).get_state()
            if dropout
            else torch.empty(0, dtype=torch.uint8, device="cpu")
        )
        return [_with_graph(qkv, offsets, dropout, longest)[0].detach(), record]
    run = PACKED_ATTENTION.forward if use_kernel(wide) else PACKED_ATTENTION.forward_twin
    with torch.no_grad(), autocast_off(qkv):
        found: Any = run(wide, offsets.to(qkv.device), *_options(qkv, offsets, dropout, longest))
        record = torch.cat([found[i].reshape(-1).view(torch.int32) for i in _ORDER if found[i] is not None])
        return [narrowed(found[0], qkv.shape[3]).detach(), record]


def backward(grad: Tensor, qkv: Tensor, record: Tensor, offsets: Tensor, dropout: float, longest: int) -> Tensor:
    """The gradient of `qkv`. `dropout` counts only if the record says that forward had any."""
    check_packed(qkv, offsets, dropout)
    check_alike("dout", grad, qkv)
    if grad.shape != (shape := (qkv.shape[0], *qkv.shape[2:])):
        raise RuntimeError(f"dout has shape {tuple(grad.shape)}, but the output has {shape}.")
    if record.dtype == torch.uint8:
        with (
            drawing_from(_generator_outside_graphs(qkv.device), record.cpu())
            if record.numel()
            else contextlib.nullcontext()
        ):
            out, leaf = _with_graph(qkv, offsets, dropout if record.numel() else 0.0, longest)
        return torch.autograd.grad(out, leaf, grad)[0]
    with torch.no_grad(), autocast_off(qkv):
        wide, grad = widened(qkv), widened(grad)
        results = _results_in(record, wide, offsets)
        options = _options(qkv, offsets, 0.0 if results[-1] is None else dropout, longest)
        run: Any = PACKED_ATTENTION.backward if use_kernel(wide, grad) else PACKED_ATTENTION.backward_twin
        found = run(grad, wide, *results, *options)
        return narrowed(found[0], qkv.shape[3])


def _has_flash(qkv: Tensor, dropout: float) -> bool:
    with torch.enable_grad():  # some GPUs lack only its backward
        return not torch.version.hip and PACKED_ATTENTION.suits_kernels(qkv, None, None, dropout, None)


def _options(qkv: Tensor, offsets: Tensor, dropout: float, longest: int) -> tuple[int, float, float]:
    return known_lengths(qkv, offsets, longest, True)[1], float(dropout), qkv.shape[3] ** -0.5


def _results_in(record: Tensor, qkv: Tensor, offsets: Tensor) -> list[Any]:
    for dropout in (0.5, 0.0):
        results: list[Any] = list(PACKED_ATTENTION.forward_shapes(qkv.to("meta"), offsets.to("meta"), 0, dropout, 0))
        sizes = [0 if results[i] is None else results[i].nbytes // 4 for i in _ORDER]
        if record.shape == (sum(sizes),) and record.dtype == torch.int32:
            for i, words in zip(_ORDER, record.split(sizes)):
                if results[i] is not None:
                    results[i] = words.view(results[i].dtype).view(results[i].shape)
            return results
    raise RuntimeError("the record is not the one that fwd returned for this qkv and cu_seqlens.")


def _with_graph(qkv: Tensor, offsets: Tensor, dropout: float, longest: int) -> tuple[Tensor, Tensor]:
    """Both passes make the graph, since PyTorch's choice of a kernel, and so the dropout's mask, may depend on that."""
    with torch.enable_grad():
        leaf = qkv.detach().requires_grad_()
        return packed_attention(leaf, offsets, dropout, longest), leaf


def _generator_outside_graphs(device: torch.device) -> torch.Generator:
    if is_capturing(device):
        raise RuntimeError(
            "in a CUDA graph, fmhalib's dropout needs flash attention and PyTorch's own generator. "
            "Pass qkv in float16 or bfloat16, and None as the generator."
        )
    return generator_of(device)
