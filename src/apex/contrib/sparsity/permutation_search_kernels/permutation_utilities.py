"""The objective of the searches, and their handling of matrices."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def sum_after_2_to_4(matrix: Any) -> float:
    """The sum of the 2 largest magnitudes in each run of 4 columns, of a tensor or a NumPy array."""
    magnitudes = as_matrix(matrix).abs()
    return sum_in_float64(two_largest(F.pad(magnitudes, (0, -magnitudes.shape[1] % 4)).reshape(-1, 4), 1))


def two_largest(runs: Tensor, dim: int) -> Tensor:
    """The sum of the two largest of the four entries along `dim`."""
    a, b, c, d = runs.unbind(dim)
    return torch.maximum(torch.maximum(a + b, c + d), torch.maximum(a, b) + torch.maximum(c, d))


def sum_in_float64(values: Tensor) -> float:
    """The sum, taken on the CPU for a device that has no float64."""
    return float((values.cpu() if values.is_mps else values).sum(dtype=torch.float64))


def as_matrix(matrix: Any) -> Tensor:
    """A 2-D tensor of float32, or of float64 if that was given."""
    if not isinstance(matrix, Tensor):  # the copy takes negative strides and read-only arrays
        matrix = torch.as_tensor(matrix.copy() if hasattr(matrix, "copy") else matrix)
    if matrix.dim() != 2:
        raise ValueError(f"the matrix has shape {tuple(matrix.shape)}, but must be 2-D, with channels as its columns.")
    return matrix.detach().to(torch.promote_types(matrix.dtype, torch.float32))


def search_and_apply(
    matrix: Any, labels: Sequence[int] | None, search: Callable[[Tensor], list[int]]
) -> tuple[Any, float, list[int]]:
    """The permuted matrix, the seconds that `search` took, and the columns' `labels` in their new order."""
    values, began = as_matrix(matrix), time.perf_counter()
    if labels is not None and len(labels) != values.shape[1]:
        raise ValueError(f"permutation has {len(labels)} labels, but the matrix has {values.shape[1]} columns.")
    order = search(values)
    return matrix[:, order], time.perf_counter() - began, order if labels is None else [labels[i] for i in order]
