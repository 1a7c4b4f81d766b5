"""The transducer."""

import torch
from torch import Tensor

from apex._doctor.checks import Pairs, both_ways
from apex.contrib.transducer import TransducerJoint, TransducerLoss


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


CHECKS = {"transducer": _transducer}
