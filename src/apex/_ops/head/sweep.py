"""One sweep over the tokens that count, a chunk at a time: their results, and the gradients if they are asked for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from apex._distributed.collectives import all_gather, all_reduce
from apex._ops.head.formula import Formula, Head, head_of, merged
from apex._ops.head.passes import Pull
from apex._ops.weight_gradient import product_into
from apex._runtime.precision import autocast_off, compute_dtype
from apex._runtime.torch_private.checked import assert_on_device
from apex._runtime.torch_private.groups import group_named
from apex._runtime.upload import is_capturing

MOST_ROWS = 8192  # in a chunk. Each chunk reads and writes the weight's whole gradient, so they should be few
FEW_CHUNKS = 2  # whose gradients may be added in bfloat16: that errs by a fifth more than rounding once
FEW_ROWS = 512  # so few that a GPU's products wait for the weight, and skipping some would not repay the host's wait


class Options(NamedTuple):
    scale: float
    cap: float
    smoothing: float
    z_loss: float
    with_entropy: bool
    ignored: int
    dtype: torch.dtype  # of the products
    group: str  # the name of the group that shares the classes, or ""
    skips: bool  # the rows that do not count
    has_few_chunks: bool

    def formula(self) -> Formula:
        return Formula(self.scale, self.cap, self.smoothing, self.z_loss, self.with_entropy, self.ignored)


class Unscaled(NamedTuple):
    """Gradients that are still to be multiplied by `rest`, unless that is None."""

    dx: Tensor | None  # for the tokens that count, which are at `places`
    dweight: Tensor | None
    dbias: Tensor | None
    places: Tensor
    rest: Tensor | None


def chunk_rows(weight: Tensor, dtype: torch.dtype) -> int:
    """A chunk of logits takes at most 1 GiB on a GPU and 16 MiB elsewhere, but it may always have 128 rows."""
    room = min(2**30, torch.cuda.get_device_properties(weight.device).total_memory // 32) if weight.is_cuda else 2**24
    row_bytes = weight.shape[0] * max(dtype.itemsize, 2 if weight.is_cuda else 4)
    return min(max(room // row_bytes // 128, 1) * 128, MOST_ROWS)


def empty_gradients(x: Tensor, weight: Tensor, bias: Any, options: Options, wanted: Sequence[bool]) -> Unscaled:
    """Sums over many chunks are in float32. So is all that float16 could not hold without its loss scale."""
    dtype, tokens, pitch = options.dtype, math.prod(x.shape[:-1]), pitch_of(weight)
    wide = torch.promote_types(dtype, torch.float32)
    is_narrow = dtype == torch.bfloat16 and not options.group
    is_final = options.has_few_chunks and dtype == weight.dtype == torch.bfloat16
    return Unscaled(
        x.new_empty((tokens, x.shape[-1]), dtype=dtype if is_narrow else wide) if wanted[0] else None,
        x.new_empty((pitch, x.shape[-1]), dtype=dtype if is_final else wide) if wanted[1] else None,
        x.new_empty(pitch, dtype=wide) if wanted[2] and bias is not None else None,
        x.new_empty(tokens, dtype=torch.int32),
        x.new_empty((), dtype=wide) if dtype == torch.float16 else None,
    )


def pitch_of(weight: Tensor) -> int:
    """At other widths cuBLAS falls back to kernels that are several times slower."""
    classes = weight.shape[0]
    return classes if classes % 8 == 0 else (classes + 63) // 64 * 64


def sweep(
    passes: Any,
    tensors: Sequence[Any],
    options: Options,
    wanted: Sequence[bool],
    is_mean: bool = False,
    grads: Sequence[Tensor | None] = (None, None),
) -> tuple[Tensor, Tensor, Unscaled]:
    """The three results of each token; the sum of the labels' weights; and the `wanted` gradients.

    Those are of the mean or the sum of the losses, or else for the `grads` of each token's loss and entropy.
    """
    x, weight, bias, target, class_weights = tensors
    dtype, group = options.dtype, group_named(options.group) if options.group else None
    wide, target = torch.promote_types(dtype, torch.float32), target.reshape(-1).contiguous()
    total = target.shape[0]
    with autocast_off(x):
        class_weights = None if class_weights is None else class_weights.to(wide).contiguous()
        first, classes, chunk = _shard(weight, dtype, group)
        if class_weights is not None and len(class_weights) != classes:
            raise RuntimeError(f"weight has {len(class_weights)} values, but the ranks have {classes} classes in all.")
        results, packs = x.new_empty((3, total), dtype=wide), _may_wait(target, options)
        order, places, tally, mass = passes.survey(target, class_weights, results, classes, options.ignored, packs)
        head = head_of(options.formula(), target, class_weights, first, weight.shape[0], classes)
        # Whatever can be done now is, since the device idles from the wait for the count until the first product.
        gradients = empty_gradients(x, weight, bias, options, wanted)._replace(places=places)
        pull = _pull(head, mass[1] if is_mean else None, grads, gradients.rest) if any(wanted) else None
        x, weight, bias = x.reshape(total, x.shape[-1]).to(dtype), _padded(weight, dtype), _padded(bias, dtype)
        count = _rows_to_compute(head, tally, packs)
        x = x if count == total else x.index_select(0, order[:count])
        chunk = min(count, _evened(count, chunk))
        room = x.new_empty((chunk, weight.shape[0]))
        for start in range(0, count, max(chunk, 1)):
            rows = slice(start, min(start + chunk, count))
            part, logits, tokens = _cut(x, rows), _cut(room, slice(0, rows.stop - start)), _cut(order, rows)
            if bias is None:
                torch.mm(part, weight.t(), out=logits)
            else:
                torch.addmm(bias, part, weight.t(), out=logits)
            statistics = None if group is None else merged(_gathered(passes.measure(logits, tokens, head), group))
            passes.finish(logits, tokens, head, statistics, results, pull)
            _add_gradients(gradients, logits, part, weight, rows)
        if gradients.dx is not None and count < total:
            gradients.dx[count:] = 0
        if gradients.dx is not None and count and group is not None:
            all_reduce(gradients.dx[:count], group)
        for gradient in () if count else gradients[1:3]:
            if gradient is not None:
                gradient.zero_()
    return results, mass[0], gradients


def scaled(passes: Any, tensors: Sequence[Any], found: Unscaled, grad: Tensor | None, overwrites: bool) -> list[Any]:
    """The gradients of x, the weight and the bias, in their dtypes."""
    gradients: list[Tensor | None] = []
    for tensor, source, places in zip(tensors, found[:3], (found.places, None, None)):
        if source is None:
            gradients.append(None)
            continue
        is_reused = overwrites and places is None and source.dtype == tensor.dtype
        gradients.append(
            result := _cut(source, slice(0, tensor.shape[0])) if is_reused else tensor.new_empty(tensor.shape)
        )
        if result.numel() and not (is_reused and grad is None and found.rest is None):
            passes.rescale(source, result, places, grad, found.rest)
    return gradients


def _add_gradients(gradients: Unscaled, dlogits: Tensor, x: Tensor, weight: Tensor, rows: slice) -> None:
    if gradients.dx is not None:
        product_into(_cut(gradients.dx, rows), dlogits, weight, adds=False)
    if gradients.dweight is not None:
        product_into(gradients.dweight, dlogits.t(), x, adds=rows.start > 0)
    if gradients.dbias is not None:
        if rows.start:
            gradients.dbias.add_(dlogits.sum(0, dtype=gradients.dbias.dtype))
        else:
            torch.sum(dlogits, 0, dtype=gradients.dbias.dtype, out=gradients.dbias)


def _pull(head: Head, share: Tensor | None, grads: Sequence[Tensor | None], rest: Tensor | None) -> Pull:
    """With float16, the logits' gradient is lifted to the top of its range, and `rest` is set to what undoes that."""
    dlosses, dentropies = [None if g is None else g.reshape(-1).to(compute_dtype(g)).contiguous() for g in grads]
    if dlosses is None and dentropies is not None:
        dlosses = torch.zeros_like(dentropies)
    if rest is None:
        return Pull(share, dlosses, dentropies)
    peak = torch.full_like(rest, abs(head.formula.scale))
    if head.class_weights is not None:
        peak *= head.class_weights.abs().max().clamp(min=1)
    if dlosses is not None and len(dlosses):
        sizes = dlosses.abs() if dentropies is None else dlosses.abs() + dentropies.abs()
        peak *= sizes.masked_fill(head.target == head.formula.ignored, 0).max()
    unit = peak.clamp_(min=1e-30) / 2048  # leaves a factor of 32 for the entropy and the z-loss
    rest.copy_(unit if share is None else unit * share)
    return Pull(unit.reciprocal(), dlosses, dentropies)


def _cut(tensor: Tensor, rows: slice) -> Tensor:
    """With few tokens the host is the limit, and even a view shows."""
    return tensor if rows.stop - rows.start == tensor.shape[0] else tensor[rows]


def _may_wait(target: Tensor, options: Options) -> bool:
    """Whether the host is to read how many tokens count, and leave out the others."""
    if not target.is_cuda:
        return True
    return options.skips and target.shape[0] > FEW_ROWS and not is_capturing(target.device)


def _rows_to_compute(head: Head, tally: Tensor, waits: bool) -> int:
    if tally.is_meta:
        return 0
    if not waits:
        assert_on_device(tally[1], "target holds a label that is neither a class nor ignore_index")
        return head.target.shape[0]
    count, is_sound = tally.tolist()
    if not is_sound:
        labels = head.target[head.target != head.formula.ignored]
        raise IndexError(
            f"target holds {int(labels[(labels < 0) | (labels >= head.classes)][0])}, which is out of bounds for "
            f"{head.classes} classes and is not ignore_index ({head.formula.ignored})."
        )
    return count


def _evened(count: int, most: int) -> int:
    chunks = max(-(-count // most), 1)
    return -(-count // (128 * chunks)) * 128


def _padded(tensor: Any, dtype: torch.dtype) -> Any:
    if tensor is None:
        return None
    if (pitch := pitch_of(tensor)) == (classes := tensor.shape[0]):
        return tensor.to(dtype)
    padded = tensor.new_empty((pitch, *tensor.shape[1:]), dtype=dtype)
    padded[:classes].copy_(tensor)
    padded[classes:].zero_()
    return padded


def _shard(weight: Tensor, dtype: torch.dtype, group: Any) -> tuple[int, int, int]:
    """This rank's first class, the number of all classes, and the rows of a chunk."""
    if group is None:
        return 0, weight.shape[0], chunk_rows(weight, dtype)
    own = torch.tensor([len(weight), chunk_rows(weight, dtype)], device=weight.device)
    widths, chunks = _gathered(own, group).t().tolist()
    return sum(widths[: dist.get_rank(group)]), sum(widths), min(chunks)


def _gathered(part: Tensor, group: Any) -> Tensor:
    whole = part.new_empty(dist.get_world_size(group) * part.numel())
    all_gather(whole, part.reshape(-1), group)
    return whole.view(-1, *part.shape)
