"""Draws the random numbers of an earlier moment again, and leaves the generator as it was."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def generator_of(device: torch.device) -> torch.Generator:
    """The one that operators on `device` draw from."""
    if device.type == "cpu":
        return torch.default_generator
    return torch.cuda.default_generators[device.index]


@contextlib.contextmanager
def drawing_from(generator: torch.Generator, state: Tensor) -> Iterator[None]:
    present = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(present)
