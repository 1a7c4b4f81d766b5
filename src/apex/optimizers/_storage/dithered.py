"""bfloat16 weights and moments that are rounded stochastically, and where their noise comes from."""

import operator
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor import Scalar, formats
from apex._ops.multi_tensor.shards import offset_of_shard
from apex._runtime.upload import is_capturing, upload
from apex.optimizers._batches import Batch
from apex.optimizers._storage.formats import MomentFormat, WeightFormat, refuse_float16


class StochasticWeights(WeightFormat):
    dtypes, is_dithered = (torch.bfloat16,), True

    def check(self, dtypes: set[torch.dtype]) -> None:
        refuse_float16("stochastic_rounding", dtypes)


class DitheredMoment(MomentFormat):
    is_dithered = True


def add_noise(
    batches: Sequence[Batch], columns: tuple[int, ...], counts: Sequence[Scalar], known: dict[Any, Any]
) -> None:
    """Each parameter's noise follows from the seed, the step and its place alone, so all replicas agree.

    `counts` has the step of each batch.
    """
    for position, batch in enumerate(batches):
        device, group = batch.params[0].device, batch.group
        key = (
            group["rounding_seed"],
            batch.number,
            device,
            list(map(id, group["params"])),
            list(map(id, batch.params)),
        )
        known_key, starts = known.get(position, (None, None))
        if key != known_key or is_capturing(device):
            starts = _starts_of(batch)
            if not is_capturing(device):  # what is made then holds nothing until a replay
                known[position] = key, starts
        batch.lists.dither = formats.Dither(columns, starts, counts[position])


def _starts_of(batch: Batch) -> Tensor:
    index_of = {id(p): index for index, p in enumerate(batch.group["params"])}
    names = [f"{batch.group['rounding_seed']} {batch.number} {index_of[id(p)]}".encode() for p in batch.params]
    starts = map(operator.add, map(zlib.crc32, names), map(offset_of_shard, batch.params))
    return upload(starts, batch.params[0].device).int()


STOCHASTIC_WEIGHTS, BFLOAT16_MOMENT = StochasticWeights(), DitheredMoment(torch.bfloat16)
