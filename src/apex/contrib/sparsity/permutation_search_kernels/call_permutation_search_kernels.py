"""Chooses a search by its options."""

from collections.abc import Mapping
from typing import Any

from apex.contrib.sparsity._progress import Progress, Report
from apex.contrib.sparsity.permutation_search_kernels._strategies import by_tournament, by_windows
from apex.contrib.sparsity.permutation_search_kernels.permutation_utilities import as_matrix


def accelerated_search_for_good_permutation(
    matrix_group: Any, options: Mapping[str, Any] | None = None, verbosity: int = 0
) -> list[int]:
    """An order `p` for which `matrix_group[:, p]` keeps more magnitude under 2:4 pruning, or else the identity.

    The search runs on the matrix's device. With `verbosity` above 0, a long one shows its progress.
    """
    with Progress(verbosity > 0) as progress:
        return search(matrix_group, options or {}, progress)


def search(matrix: Any, options: Mapping[str, Any], report: Report) -> list[int]:
    """The order that the strategy in `options` finds. It tells `report` how far it has come."""
    matrix, strategy = as_matrix(matrix), options.get("strategy", "exhaustive")
    if strategy == "exhaustive":
        return by_windows(matrix, options.get("stripe_group_size", 8), options.get("escape_attempts", 100), report)
    if strategy == "progressive channel swap":
        seconds = options.get("progressive_search_time_limit", 60)
        return by_tournament(matrix, seconds, options.get("improvement_threshold", 1e-9), report)
    if strategy == "user defined":
        return list(range(matrix.shape[1]))
    raise ValueError(f"strategy is {strategy!r}. Use 'exhaustive', 'progressive channel swap' or 'user defined'.")
