"""Runs a rule over one bucket with the Triton kernel: keeps the tables that it reads, and launches it."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from apex._kernels.launcher import cdiv, current_stream
from apex._kernels.multi_tensor import Pass
from apex._ops.multi_tensor.layout import Bucket
from apex._ops.multi_tensor.rule import Columns, Measures, Rule, Scalar
from apex._ops.multi_tensor.upload import is_capturing, upload


class KernelRunner:
    """Serves one set of tensors, whose addresses it reads once, on the stream that is current when it is made."""

    def __init__(self, bucket: Bucket, lists: Columns) -> None:
        self._bucket, device = bucket, bucket.device
        # Tables belong to the stream that filled them. Those made during a capture are filled only by its replays.
        self._tables = {} if is_capturing(device) else bucket.cache.setdefault(current_stream(device.index), {})
        addresses = tuple(map(Tensor.data_ptr, itertools.chain.from_iterable(map(bucket.select, lists))))
        known = self._tables.setdefault("addresses", {})
        self._addresses = known.get(addresses)
        if self._addresses is None:
            self._check_allocated(addresses)
            # Gradients move between a few sets of addresses, and groups of like shapes share a bucket.
            if len(known) >= max(8, 1024 // len(addresses)):
                known.clear()
            self._addresses = known[addresses] = upload(addresses, device)

    def run(
        self,
        rule: Rule,
        scalars: tuple[Scalar, ...],
        per_tensor: Sequence[Tensor],
        skip: Tensor | None,
        flag: Tensor | None,
        wanted: tuple[bool, bool],
    ) -> Measures:
        bucket, device, count = self._bucket, self._bucket.device, len(self._bucket.sizes)
        if (kernel := bucket.cache.get(rule)) is None:
            kernel = bucket.cache[rule] = Pass(rule.kernel, bucket.dtypes, rule.reads, rule.writes, rule.measure)
        chunks, owners, table = self._tables.get(kernel.chunk) or self._cut_into_chunks(kernel.chunk)
        arguments = (owners, table, self._addresses, count, scalars or (0.0,), tuple(per_tensor) or None, skip)
        if rule.measure in (None, "finite"):
            kernel.apply(device, chunks, *arguments, flag, None)
            return Measures(None, None)
        partials = torch.empty((rule.measured, chunks), dtype=torch.float32, device=device)
        each = partials.new_empty((rule.measured, count)) if wanted[0] else None
        total = partials.new_empty(rule.measured) if wanted[1] else None
        kernel.apply(device, chunks, *arguments, None, partials)
        kernel.combine(partials, table, count, each, total, flag)
        return Measures(each, total)

    def _cut_into_chunks(self, chunk: int) -> tuple[int, Tensor, Tensor]:
        bucket = self._bucket
        firsts = list(itertools.accumulate((cdiv(size, chunk) for size in bucket.sizes), initial=0))
        table = upload(firsts + bucket.sizes + bucket.positions, bucket.device)
        numbers = torch.arange(firsts[-1], device=bucket.device)
        owners = torch.searchsorted(table[1 : len(firsts)], numbers, right=True, out_int32=True)
        self._tables[chunk] = firsts[-1], owners, table
        return self._tables[chunk]

    def _check_allocated(self, addresses: tuple[int, ...]) -> None:
        if 0 in addresses and any(size and not at for at, size in zip(addresses, itertools.cycle(self._bucket.sizes))):
            raise RuntimeError(
                "a tensor's storage has been freed, as sharding libraries do. Gather it before this call."
            )
