"""Watches which addresses the interpreted kernels touch."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch


@contextlib.contextmanager
def accesses_stay_inside(device):
    """Fails before a load or store leaves the tensors that its kernel was given. Yields the addresses loaded."""
    if device.type != "cpu":
        pytest.skip("needs the interpreter")
    from triton.runtime.interpreter import InterpreterBuilder

    from apex._kernels.launch.launcher import Launcher

    spans, loaded = [], set()
    launch, load, store = (
        Launcher.launch_through_triton,
        InterpreterBuilder.create_masked_load,
        InterpreterBuilder.create_masked_store,
    )

    def note_spans(self, grid, arguments, constants):
        spans.clear()
        for tensor in arguments:
            if isinstance(tensor, torch.Tensor) and tensor.numel():
                last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
                spans.append((tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()))
        launch(self, grid, arguments, constants)

    def checked(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        assert not addresses.size or any(low <= addresses.min() and addresses.max() <= high for low, high in spans)
        return addresses.tolist()

    def checked_load(self, pointers, mask, *others):
        loaded.update(checked(pointers, mask))
        return load(self, pointers, mask, *others)

    def checked_store(self, pointers, values, mask, *others):
        checked(pointers, mask)
        return store(self, pointers, values, mask, *others)

    with (
        mock.patch.object(Launcher, "launch_through_triton", note_spans),
        mock.patch.multiple(InterpreterBuilder, create_masked_load=checked_load, create_masked_store=checked_store),
    ):
        yield loaded


def addresses_of(tensor, chosen):
    """Where the `chosen` elements of a contiguous tensor lie."""
    return set(
        (tensor.data_ptr() + chosen.expand_as(tensor).flatten().nonzero()[:, 0] * tensor.element_size()).tolist()
    )
