"""Masks that keep n of every m weights. A pattern's name is that of a function here: assign one to add your own."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_PATTERNS = 2**17  # 6×6 blocks that keep 2 of each row have 67,950
_CHUNK = 2**24  # elements of one temporary


def create_mask(tensor: Tensor, pattern: str = "m4n2_1d", density: float = 0.5) -> Tensor:
    """Ones where `pattern` keeps a weight, and zeros elsewhere, in the shape and dtype of `tensor`.

    The pattern sees a matrix whose columns are the input channels: dimension 1, or the only one.
    """
    function = find_pattern(pattern)
    if tensor.dim() == 0:
        raise ValueError("tensor has no dimensions, so it has no channels to prune.")
    if tensor.numel() == 0:
        return torch.ones_like(tensor)
    if hasattr(tensor, "full_tensor"):  # a DTensor, whose shards may cut through runs and blocks
        from torch.distributed.tensor import distribute_tensor

        sharded: Any = tensor.detach()
        mask = create_mask(sharded.full_tensor(), pattern, density)
        return distribute_tensor(mask, sharded.device_mesh, sharded.placements, src_data_rank=None)
    axes = {1: [0], 3: [0, 2, 1]}.get(tensor.dim(), [*range(2, tensor.dim()), 0, 1])
    moved = tensor.detach().permute(axes).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    mask = function(moved.view(-1, moved.shape[-1]), density).reshape(moved.shape)
    return mask.permute([axes.index(axis) for axis in range(tensor.dim())]).to(tensor).contiguous()


def find_pattern(name: str) -> Callable[[Tensor, float], Tensor]:
    """The function of this module that has this name."""
    function = globals().get(name)
    if not callable(function):
        raise ValueError(
            f"there is no mask pattern {name!r}. Use 'm4n2_1d', 'm4n2_2d_greedy', 'm4n2_2d_best', "
            "or the name of a function that you assigned in sparse_masklib."
        )
    return function


def fill(x: Tensor) -> float:
    """The fraction of the elements that are not zero."""
    return int(x.count_nonzero()) / max(x.numel(), 1)


def m4n2_1d(mat: Tensor, density: float) -> Tensor:
    """Keep the 2 largest magnitudes of each run of 4 columns. `density` has no effect."""
    return mn_1d_best(mat, 4, 2)


def m4n2_2d_greedy(mat: Tensor, density: float) -> Tensor:
    """`mn_2d_greedy` for 2 of 4. `density` has no effect."""
    return mn_2d_greedy(mat, 4, 2)


def m4n2_2d_best(mat: Tensor, density: float) -> Tensor:
    """`mn_2d_best` for 2 of 4, so that the transpose is 2:4 too. `density` has no effect."""
    return mn_2d_best(mat, 4, 2)


def mn_1d_best(matrix: Tensor, m: int, n: int) -> Tensor:
    """Keep the `n` largest magnitudes of each run of `m` columns. A short last run is padded with zeros."""
    runs = F.pad(_magnitudes(matrix, m, n), (0, -matrix.shape[1] % m))
    # A stable sort, so that ties fall alike on every device and rank, and never to the padding.
    largest = runs.reshape(-1, m).argsort(dim=1, descending=True, stable=True)[:, :n]
    mask = torch.zeros(len(largest), m, dtype=torch.int32, device=matrix.device).scatter_(1, largest, 1)
    return mask.view(runs.shape)[:, : matrix.shape[1]].contiguous()


def mn_2d_greedy(matrix: Tensor, m: int, n: int) -> Tensor:
    """In each m×m block, keep entries by falling magnitude while their row and column have fewer than `n`."""

    def choose(blocks: Tensor) -> Tensor:
        kept = torch.zeros_like(blocks, dtype=torch.int32)
        in_row, in_column = kept.new_zeros(2, len(blocks), m)
        for entry in blocks.argsort(dim=1, descending=True, stable=True).split(1, 1):
            row, column = entry // m, entry % m
            fits = ((in_row.gather(1, row) < n) & (in_column.gather(1, column) < n)).int()
            kept.scatter_(1, entry, fits)
            in_row.scatter_add_(1, row, fits)
            in_column.scatter_add_(1, column, fits)
        return kept

    return _by_blocks(_magnitudes(matrix, m, n), m, choose)


def mn_2d_best(matrix: Tensor, m: int, n: int) -> Tensor:
    """In each m×m block, the pattern with `n` in every row and column that keeps the most magnitude."""

    def choose(blocks: Tensor) -> Tensor:
        patterns = torch.tensor(_balanced_patterns(m, n), dtype=torch.int64, device=blocks.device)
        # Not a matrix product, which TF32 and autocast would round.
        parts = blocks.split(max(1, _CHUNK // max(patterns.numel(), 1)))
        best = torch.cat([part[:, patterns].sum(2).argmax(1) for part in parts])
        return torch.zeros_like(blocks, dtype=torch.int32).scatter_(1, patterns[best], 1)

    return _by_blocks(_magnitudes(matrix, m, n), m, choose)


def _magnitudes(matrix: Tensor, m: int, n: int) -> Tensor:
    if matrix.dim() != 2:
        raise ValueError(f"matrix has shape {tuple(matrix.shape)}, but must be 2-D. create_mask takes other shapes.")
    if m < 1 or not 0 <= n <= m:
        raise ValueError(f"cannot keep n={n} of every m={m} weights.")
    return matrix.detach().float().abs()


def _by_blocks(magnitudes: Tensor, m: int, choose: Callable[[Tensor], Tensor]) -> Tensor:
    """`choose` maps whole blocks, one to a row, to their masks. What is left over is kept."""
    down, across = magnitudes.shape[0] // m, magnitudes.shape[1] // m
    mask = torch.ones(magnitudes.shape, dtype=torch.int32, device=magnitudes.device)
    if down and across:
        blocks = magnitudes[: down * m, : across * m].reshape(down, m, across, m).transpose(1, 2)
        kept = choose(blocks.reshape(-1, m * m)).view(down, across, m, m)
        mask[: down * m, : across * m] = kept.transpose(1, 2).reshape(down * m, across * m)
    return mask


@functools.cache
def _balanced_patterns(m: int, n: int) -> list[tuple[int, ...]]:
    """The flat positions that each pattern keeps, built row by row."""
    patterns: list[tuple[tuple[int, ...], list[int]]] = [((), [n] * m)]  # with the room left in each column
    for row in range(m):
        grown = []
        for kept, room in patterns:
            urgent = [column for column in range(m) if room[column] == m - row]
            optional = [column for column in range(m) if 0 < room[column] < m - row]
            for chosen in itertools.combinations(optional, n - len(urgent)):
                columns = (*urgent, *chosen)
                left = [free - (column in columns) for column, free in enumerate(room)]
                grown.append(((*kept, *(row * m + column for column in columns)), left))
                if len(grown) > _MOST_PATTERNS:
                    raise ValueError(f"m={m}, n={n} has over {_MOST_PATTERNS} patterns to try. Use mn_2d_greedy.")
        patterns = grown
    return [kept for kept, _ in patterns]
