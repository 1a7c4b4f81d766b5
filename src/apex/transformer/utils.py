"""Exact division, and flat tensors cut over the tensor group."""

from torch import Tensor

from apex.transformer import parallel_state
from apex.transformer._checks import share_of
from apex.transformer._collectives import gather_rows, own_piece


def ensure_divisibility(numerator: int, denominator: int) -> None:
    """Raise AssertionError if the division leaves a remainder."""
    divide(numerator, denominator)


def divide(numerator: int, denominator: int) -> int:
    """The quotient. A remainder raises AssertionError."""
    return share_of("the numerator", numerator, denominator, "the denominator")


def split_tensor_into_1d_equal_chunks(tensor: Tensor) -> Tensor:
    """This rank's piece of the flattened tensor."""
    return own_piece(tensor.reshape(-1), 0)


def gather_split_1d_tensor(tensor: Tensor) -> Tensor:
    """The pieces of the tensor group, joined in a new flat tensor without autograd."""
    flat = tensor.detach().reshape(-1)
    return flat.clone() if parallel_state.get_tensor_model_parallel_world_size() == 1 else gather_rows(flat).get()
