"""Private names that the head relies on."""

import torch
from torch import Tensor


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails as PyTorch's own losses do on a GPU: later, and without making the host wait."""
    torch._assert_async(condition, message)


def is_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0
