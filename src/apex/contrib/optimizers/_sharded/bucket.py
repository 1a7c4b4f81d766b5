"""A bucket of parameters, and this rank's slice of it."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from apex._distributed.buckets import FlatLayout
from apex._distributed.collectives import all_gather
from apex.contrib.optimizers._sharded.grid import Grid

Dtypes = tuple[torch.dtype, torch.dtype, torch.dtype]  # of the state, of gradients, and of new weights
Range = tuple[int, int]


@dataclasses.dataclass
class ParameterFragment:
    """Where a parameter lies in its bucket, and which part of it this rank owns. Ranges count elements in memory."""

    param_group_id: int
    param_id: int
    bucket_id: int
    param_range: Range
    bucket_range: Range
    in_local_shard: bool
    shard_range: Range | None
    shard_bucket_range: Range | None
    shard_param_range: Range | None


class StateBucket:
    """Whole parameters of one dtype. A shard is this rank's slice, and a piece is one parameter's part of that."""

    def __init__(
        self, number: int, params: list[Tensor], places: list[tuple[int, int]], dtypes: Dtypes, grid: Grid, offset: int
    ) -> None:
        """`places` has each parameter's group and its index there. `offset` is the size of earlier such buckets."""
        self.params, self.device, self.grid, self.contiguous_buffer_offset = params, params[0].device, grid, offset
        self.dtype, self.grad_sync_dtype, self.param_sync_dtype = dtypes
        self.layout = FlatLayout(params, grid.shard_count)
        self.bucket_size, self.shard_size = self.layout.size, self.layout.size // grid.shard_count
        self.fragments = [self._fragment(number, place, span) for place, span in zip(places, self.layout.ranges)]
        self._owned = [fragment.shard_param_range for fragment in self.fragments]
        first = grid.shard * self.shard_size
        cuts = [min(max(edge - first, 0), self.shard_size) for span in self.layout.ranges for edge in span]
        self._gaps_and_pieces = [end - start for start, end in zip([0, *cuts], [*cuts, self.shard_size])]

    def dtypes(self) -> Dtypes:
        return self.dtype, self.grad_sync_dtype, self.param_sync_dtype

    @property
    def wire_dtype(self) -> torch.dtype:
        """What new weights travel in. float32 would carry bits that a 16-bit parameter then drops."""
        return self.params[0].dtype if self.param_sync_dtype == torch.float32 else self.param_sync_dtype

    @property
    def gather_bytes(self) -> list[int]:
        """What new weights take up while they travel: this rank's, and all."""
        return [size * self.wire_dtype.itemsize for size in (self.shard_size, self.bucket_size)]

    def new_shard(self, dtype: torch.dtype) -> Tensor:
        return torch.zeros(self.shard_size, dtype=dtype, device=self.device)

    def pieces(self, shard: Tensor) -> Sequence[Tensor]:
        """One view for each parameter. It is empty if other ranks own all of that."""
        return shard.split_with_sizes(self._gaps_and_pieces)[1::2]

    def shard_of(self, tensors: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        """This rank's slice of tensors shaped like the parameters, with zeros for None."""
        shard, sources, targets = self.new_shard(dtype), [], []
        for slot, (tensor, owned, piece) in enumerate(zip(tensors, self._owned, self.pieces(shard))):
            if tensor is not None and owned is not None:
                sources.append(self.layout.in_memory_order(tensor.detach(), slot)[slice(*owned)])
                targets.append(piece)
        if targets:
            torch._foreach_copy_(targets, sources)
        return shard

    def wholes_of(self, shard: Tensor) -> list[Tensor]:
        """The inverse of `shard_of`, as separate tensors on the CPU. Collective."""
        flat = shard.new_empty(self.bucket_size)
        all_gather(flat, shard, self.grid.shards)
        return [view.to("cpu", copy=True) for view in self.layout.views(flat)]

    def _fragment(self, number: int, place: tuple[int, int], span: Range) -> ParameterFragment:
        first = self.grid.shard * self.shard_size
        start, end = max(span[0], first), min(span[1], first + self.shard_size)
        owned = [(start - origin, end - origin) if start < end else None for origin in (first, 0, span[0])]
        return ParameterFragment(
            *place, number, (0, span[1] - span[0]), span, start < end, owned[0], owned[1], owned[2]
        )
