"""softmax(scale · input) with −10000 where the mask is 1, without autograd. A fully masked row gives zeros."""

from torch import Tensor

from apex._ops.scaled_softmax import Scale, scaled_softmax_forward
from apex.transformer.functional.fused_softmax import FusedScaleMaskSoftmax
from scaled_softmax_cuda import backward

__all__ = ["backward", "forward", "get_batch_per_block"]

get_batch_per_block = FusedScaleMaskSoftmax.get_batch_per_block


def forward(input: Tensor, mask: Tensor, scale: Scale, /) -> Tensor:
    """The probabilities, for (batch, heads, queries, keys) and a mask whose four dimensions may each be 1."""
    return scaled_softmax_forward(input, mask, scale, False)
