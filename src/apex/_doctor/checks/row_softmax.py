"""Cross entropy, the scaled softmax and the transducer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._doctor.checks import Pairs, both_ways
from apex.contrib.transducer import TransducerJoint, TransducerLoss
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.transformer.functional.fused_softmax import scaled_masked_softmax


def _cross_entropy(device: torch.device) -> Pairs:
    labels = torch.tensor([3, 0, 130, 64], device=device)
    return both_ways(
        lambda x: SoftmaxCrossEntropyLoss.apply(x, labels, 0.1),
        lambda x: F.cross_entropy(x, labels, ignore_index=0, reduction="none", label_smoothing=0.1),
        torch.randn(4, 131, device=device),
    )


def _scaled_softmax(device: torch.device) -> Pairs:
    mask = torch.ones(1, 1, 4, 32, dtype=torch.bool, device=device).triu(20)
    return both_ways(
        lambda x: scaled_masked_softmax(x, mask, 0.5),
        lambda x: (0.5 * x).masked_fill(mask, -10000.0).softmax(-1),
        torch.randn(1, 2, 4, 32, device=device),
    )


def _transducer(device: torch.device) -> Pairs:
    """Two frames and one label, so two alignments."""
    g = torch.randn(1, 2, 8, device=device)
    two, one = torch.tensor([2], device=device), torch.tensor([1], device=device)

    def plain(f: Tensor) -> Tensor:
        logp = (f[0, :, None] + g).log_softmax(-1)
        early, late = logp[0, 0, 1] + logp[0, 1, 0], logp[0, 0, 0] + logp[1, 0, 1]
        return -(torch.logaddexp(early, late) + logp[1, 1, 0])[None]

    return both_ways(
        lambda f: TransducerLoss()(TransducerJoint()(f, g, two, two), one[None], two, one, 0),
        plain,
        torch.randn(1, 2, 8, device=device),
    )


CHECKS = {"cross entropy": _cross_entropy, "scaled softmax": _scaled_softmax, "transducer": _transducer}
