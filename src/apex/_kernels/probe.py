"""The smallest kernel. Importing Triton proves nothing: its first launch needs a C compiler, Python.h and a cache."""

import torch
import triton
import triton.language as tl

from apex._kernels.launcher import Launcher


@Launcher
@triton.jit
def _probe(target: tl.tensor) -> None:
    tl.store(target, 1.0)


def probe(device: torch.device) -> None:
    target = torch.empty(1, dtype=torch.float32, device=device)
    for _ in range(2):  # the second launch takes the launcher's own route
        _probe(device, (1,), target)
