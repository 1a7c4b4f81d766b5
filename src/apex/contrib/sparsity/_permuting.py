"""Searches an order for each free run of channels, and moves the model's tensors into it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from apex.contrib.sparsity._analysis.ledger import Place, Run
from apex.contrib.sparsity._progress import Progress
from apex.contrib.sparsity._ranks import Ranks
from apex.contrib.sparsity.permutation_search_kernels.call_permutation_search_kernels import search
from apex.contrib.sparsity.permutation_search_kernels.permutation_utilities import (
    as_matrix,
    sum_after_2_to_4,
    sum_in_float64,
)

_NEGLIGIBLE_LOSS = 1e-3
_WIDEST_EXHAUSTIVE = 2048
_FOR_WIDER = {"strategy": "progressive channel swap", "progressive_search_time_limit": 120}


class Search(NamedTuple):
    """A free run, and the places whose retained magnitude decides its order."""

    run: Run
    readers: list[Place]  # the input channels of pruned weights

    @property
    def cost(self) -> int:
        return self.run.length**2 * sum(tensor.numel() // tensor.shape[1] for tensor, _, _ in self.readers)


def searches_for(runs: list[Run], pruned: set[Tensor]) -> list[Search]:
    """For the runs that are two or more whole stripes in every pruned weight that reads them."""
    found = [Search(run, [place for place in run.places if place.dim == 1 and place.tensor in pruned]) for run in runs]
    return [
        Search(run, readers)
        for run, readers in found
        if readers and run.length >= 8 and run.length % 4 == 0 and all(place.start % 4 == 0 for place in readers)
    ]


def find_orders(
    model: nn.Module, searches: list[Search], names: Mapping[Tensor, str], verbosity: int
) -> list[list[int]]:
    """The same on every rank."""
    layout = [
        (run.length, [(names.get(tensor), dim, start) for tensor, dim, start in run.places]) for run, _ in searches
    ]
    ranks = Ranks(model, layout)
    own = ranks.own([found.cost for found in searches])
    orders, done, total = {}, 0, sum(searches[number].cost for number in own)
    with Progress(verbosity > 0) as progress:
        for number in own:
            found = searches[number]
            progress.begin_part(done / total, found.cost / total, names.get(found.readers[0].tensor, ""))
            orders[number] = _order_for(found, progress)
            done += found.cost
    return ranks.share(orders, [run.length for run, _ in searches])


def _order_for(found: Search, progress: Progress) -> list[int]:
    length, device = found.run.length, found.readers[0].tensor.device
    blocks = [tensor.detach().narrow(1, start, length).movedim(1, -1) for tensor, _, start in found.readers]
    matrix = torch.cat([as_matrix(block.reshape(-1, length)).to(device) for block in blocks])
    # Also false for weights that are not finite.
    if not sum_after_2_to_4(matrix) < (1 - _NEGLIGIBLE_LOSS) * sum_in_float64(matrix.abs()) < float("inf"):
        return list(range(length))
    return search(matrix, _FOR_WIDER if length > _WIDEST_EXHAUSTIVE else {}, progress)


@torch.no_grad()
def reorder(place: Place, order: list[int], companions: Iterable[Tensor | None]) -> None:
    """Move a tensor's channels, with those of its gradient and of whatever else is laid out like it."""
    tensor, dim, start = place
    index = torch.tensor(order, device=tensor.device)
    for owner in dict.fromkeys([tensor, *companions]):
        if owner is None or owner.shape[dim] == 1:
            continue
        gradient = owner.grad if owner.is_leaf else None
        is_sparse = gradient is not None and gradient.is_sparse
        moving = [owner] if gradient is None else [owner, gradient.to_dense()]
        for values in moving:
            part = values.narrow(dim, start, len(order))
            part.copy_(part.index_select(dim, index.to(part.device)))
        if gradient is not None and is_sparse:
            owner.grad = moving[1].to_sparse(gradient.sparse_dim())
