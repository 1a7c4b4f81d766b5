"""`torch.jit.script` and `torch.jit.trace`, which PyTorch 2.16 no longer has. There, a test that calls them skips."""

import pytest
import torch

EXISTS = hasattr(torch.jit, "script")


def _skip(*arguments, **options):
    pytest.skip("this PyTorch has no TorchScript")


script, trace = (torch.jit.script, torch.jit.trace) if EXISTS else (_skip, _skip)
