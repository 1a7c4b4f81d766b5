"""The passes around a head's products, in PyTorch operators and without autograd. The kernels have the same names."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._ops.head.formula import (
    MASKED,
    Head,
    label_weights,
    own_weights,
    results_of,
    shaped,
    statistics_of,
    total_weight,
)
from apex._runtime.precision import compute_dtype

AT_ONCE = 2**25  # elements, since each pass has a few temporaries of 4 bytes an element


class Pull(NamedTuple):
    """The logits get the gradient of lift·Σ (dlosses·loss + dentropies·entropy). None is 1, 1 and 0."""

    lift: Tensor | None
    dlosses: Tensor | None
    dentropies: Tensor | None


def survey(target: Tensor, class_weights: Any, results: Tensor, classes: int, ignored: int, packs: bool) -> Any:
    """Clears the `results`, and returns four things about the labels.

    The tokens in order, with those that count first if it `packs`. Their places in that, or -1 for the others. Their
    number, and whether all their labels are classes. The sum of their weights, and its reciprocal or 0.
    """
    results.zero_()
    counts, nearest = target != ignored, target.clamp(0, classes - 1)
    is_first, count = counts | (not packs), counts.sum()
    order = (~is_first).to(torch.uint8).argsort(stable=True).int()
    places = torch.where(counts, is_first.cumsum(0) - 1, -1).int()
    tally = torch.stack((count, (~counts | (target == nearest)).all()))
    mass = count if class_weights is None else class_weights[nearest].where(counts, 0.0).sum()
    mass = mass.to(torch.float64 if target.is_cpu else torch.float32)
    return order, places, tally, torch.stack((mass, mass.reciprocal().where(count > 0, 0.0)))


def measure(logits: Tensor, order: Tensor, head: Head) -> Tensor:
    """The statistics of a chunk whose rows are the tokens `order`. Columns beyond the head's width are padding."""
    found = [
        statistics_of(shaped(logits[rows, : head.width], head.formula), head.target[order[rows]], head)
        for rows in _blocks(logits)
    ]
    return torch.cat(found, 1)


def finish(logits: Tensor, order: Tensor, head: Head, statistics: Any, results: Tensor, pull: Pull | None) -> None:
    """Writes the tokens' `results` and, given a `pull`, the gradient over the logits. `statistics` may be None."""
    for rows in _blocks(logits):
        tokens, z = order[rows], shaped(logits[rows, : head.width], head.formula)
        labels = head.target[tokens]
        measured = statistics_of(z, labels, head) if statistics is None else statistics[:, rows]
        results[:, tokens] = torch.stack(results_of(measured, labels, head))
        if pull is not None:
            logits[rows, : head.width] = _gradient(z, tokens, labels, measured, head, pull)
            logits[rows, head.width :] = 0


def rescale(source: Tensor, result: Tensor, places: Tensor | None, first: Any, second: Any) -> None:
    """result = source·first·second, rounded once. Given `places`, those are the rows of `source`, and -1 is zeros."""
    source, result = source[: len(result) if places is None else None], result.view(-1, result.shape[-1])
    source = source.view(-1, result.shape[1])
    for rows in _blocks(result):
        values = (source[rows] if places is None else source[places[rows]]).to(compute_dtype(source))
        for factor in first, second:
            values = values if factor is None else values * factor
        result[rows] = values if places is None else values.masked_fill(places[rows, None] < 0, 0)


def _gradient(z: Tensor, tokens: Tensor, labels: Tensor, statistics: Tensor, head: Head, pull: Pull) -> Tensor:
    formula, (lse, _, _, entropy) = head.formula, statistics[:, :, None]
    factor = torch.full_like(lse, formula.scale) * (1 if pull.lift is None else pull.lift)
    dloss = factor if pull.dlosses is None else factor * pull.dlosses[tokens, None]
    weights, each = label_weights(labels, head, z.dtype)[:, None], formula.smoothing / head.classes
    on_label = (1 - formula.smoothing) * weights
    rate, dz = dloss * (on_label + each * total_weight(head) + 2 * formula.z_loss * weights * lse), z - lse
    if pull.dentropies is not None:
        rate = rate - factor * pull.dentropies[tokens, None] * (dz.clamp(min=MASKED) + entropy)
    columns = labels.long()[:, None] - head.first
    nearest = columns.clamp(0, head.width - 1)
    dz.exp_().mul_(rate).scatter_add_(1, nearest, torch.where(columns == nearest, -dloss * on_label, 0.0))
    if formula.smoothing:
        dz -= dloss * each * own_weights(head)
    if formula.cap:
        dz *= 1 - (z / formula.cap).square_()
    return dz.masked_fill_(labels[:, None] == formula.ignored, 0)


def _blocks(matrix: Tensor) -> Iterator[slice]:
    rows = max(1, AT_ONCE // matrix.shape[1])
    return (slice(start, start + rows) for start in range(0, matrix.shape[0], rows))
