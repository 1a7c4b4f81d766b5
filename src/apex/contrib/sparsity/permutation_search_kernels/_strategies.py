"""The searches. Each takes a matrix and returns an order of its columns that never keeps less than the given one."""

import math
import random
import time
from collections.abc import Callable

import torch
from torch import Tensor

from apex.contrib.sparsity._progress import Report
from apex.contrib.sparsity.permutation_search_kernels._descent import Descent
from apex.contrib.sparsity.permutation_search_kernels._stripes import StripePairs, Stripes
from apex.contrib.sparsity.permutation_search_kernels.permutation_utilities import sum_after_2_to_4

WIDEST_WINDOW = 16  # 2.6 million partitions; 20 columns have 2.5 billion
MOST_GROUPS = 2**24


class Seed:
    """What `Permutation.set_identical_seed` sets, and every search starts its own generator from."""

    value = 1


def by_windows(matrix: Tensor, window: int, escapes: int, report: Report) -> list[int]:
    """Deal the most profitable groups of `window` columns again until none gains, then try `escapes` ways out."""
    if window < 8 or window % 4:
        raise ValueError(f"stripe_group_size is {window}, but must be a multiple of 4, and at least 8.")
    if escapes < 0:
        raise ValueError(f"escape_attempts is {escapes}, but must be 0 or more.")
    count = matrix.shape[1] // 4
    size = min(window // 4, count)
    if 4 * size > WIDEST_WINDOW or math.comb(count, size) > MOST_GROUPS:
        raise ValueError(
            f"{matrix.shape[1]} columns are too many to search {4 * size} at a time: the limits are {WIDEST_WINDOW} "
            f"columns in a group, and {MOST_GROUPS} groups. Lower stripe_group_size, or use 'progressive channel swap'."
        )

    def search(magnitudes: Tensor) -> Tensor:
        if size == count:  # one exact step, which float32 could spoil
            return Descent(Stripes(magnitudes.cpu().double(), size)).run(0, Seed.value, report)
        stripes = StripePairs(magnitudes) if size == 2 else Stripes(magnitudes, size)
        return Descent(stripes).run(escapes, Seed.value, report)

    return _checked(matrix, search)


def by_tournament(matrix: Tensor, seconds: float, threshold: float, report: Report) -> list[int]:
    """Pair the stripes off, round after round, until time is up or all pairs have met without a gain."""
    if not seconds >= 0:
        raise ValueError(f"progressive_search_time_limit is {seconds}, but must be 0 or more.")

    def search(magnitudes: Tensor) -> Tensor:
        began, stripes = time.monotonic(), StripePairs(magnitudes)
        count, idle = len(stripes.order), 0
        seats = stripes.order.new_tensor(random.Random(Seed.value).sample(range(count), count))
        while idle < count and (spent := time.monotonic() - began) < seconds:
            report(spent / seconds)
            pairs = torch.stack([seats[: count // 2], seats.flip(0)[: count // 2]], 1)
            gains, choices = stripes.best_deals(pairs)
            (gaining,) = (gains > max(threshold, 0)).nonzero(as_tuple=True)
            idle = 0 if len(gaining) else idle + 1
            if not idle:
                stripes.deal(pairs[gaining], choices[gaining])
            # A round robin: with an even number of players, one of them keeps its seat.
            still = 1 - count % 2
            seats = torch.cat([seats[:still], seats[still:].roll(1)])
        return stripes.order

    return _checked(matrix, search)


def _checked(matrix: Tensor, search: Callable[[Tensor], Tensor]) -> list[int]:
    """Run `search` on the whole stripes. Columns left over stay where they are."""
    if not matrix.isfinite().all():
        raise ValueError("the matrix has values that are not finite, so no order keeps more magnitude than another.")
    identity, whole = list(range(matrix.shape[1])), matrix.shape[1] // 4 * 4
    if whole < 8 or not len(matrix):
        return identity
    order = search(matrix[:, :whole].abs()).flatten().tolist() + identity[whole:]
    return order if sum_after_2_to_4(matrix[:, order]) > sum_after_2_to_4(matrix) * (1 + 1e-12) else identity
