"""The head for transforms, tracing, tensor subclasses and second derivatives.

It goes by stretches of the classes, whose number is known when the number of tokens is not.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._ops.head.formula import Head, head_of, label_weights, merged, results_of, shaped, statistics_of
from apex._ops.head.sweep import Options
from apex._runtime.precision import autocast_off
from apex._runtime.recompute import recomputed

STRETCH = 2048  # classes


def head_torch(tensors: Sequence[Any], options: Options) -> tuple[Tensor, ...]:
    """Each token's loss, z-loss and entropy, and its label's weight."""
    if options.group:
        raise NotImplementedError(
            "a vocabulary split over a process_group needs plain tensors, and has no second derivative, transform or "
            "export. Use the whole weight for those."
        )
    x, weight, bias, target, class_weights = tensors
    dtype, classes = options.dtype, weight.shape[0]
    wide, labels = torch.promote_types(dtype, torch.float32), target.reshape(-1)
    head = head_of(options.formula(), labels, None if class_weights is None else class_weights.to(wide), 0, 0, classes)
    # Wide, so that the stretches' gradients are added up in float32.
    x = x.reshape(labels.shape[0], x.shape[-1]).to(wide).where(labels[:, None] != options.ignored, 0.0)
    weights = weight.split(STRETCH)
    stretches: list[Any] = []
    for i, (part, shift) in enumerate(zip(weights, [None] * len(weights) if bias is None else bias.split(STRETCH))):
        stretch = Head(head.formula, labels, head.class_weights, head.weight_sum, i * STRETCH, part.shape[0], classes)
        measure = functools.partial(_measure, stretch, dtype)
        stretches += recomputed(measure, 3, x, part, shift, labels, head.class_weights)
    return *results_of(merged(torch.stack(stretches)), labels, head), label_weights(labels, head, wide)


def _measure(head: Head, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Any, *others: Any) -> tuple[Tensor]:
    labels, class_weights = others
    if dtype == torch.float16:  # where the gradient of a mean would round to 0
        dtype = torch.float32
    with autocast_off(x):
        logits = F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        own = Head(head.formula, labels, class_weights, head.weight_sum, head.first, head.width, head.classes)
        return (statistics_of(shaped(logits, head.formula), labels, own),)
