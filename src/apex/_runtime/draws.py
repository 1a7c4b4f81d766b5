"""Draws the random numbers of an earlier moment again, and leaves the generator as it was."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def generator_of(device: torch.device) -> torch.Generator:
    """The one that operators on a GPU, or else on the CPU, draw from."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def drawing_from(generator: torch.Generator, state: Tensor) -> Iterator[torch.Generator]:
    present = generator.get_state()
    generator.set_state(state)
    try:
        yield generator
    finally:
        generator.set_state(present)
