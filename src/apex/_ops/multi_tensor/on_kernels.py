"""Runs a rule over one bucket with the Triton kernel: keeps the tables that it reads, and launches it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor.formats import Dither
from apex._ops.multi_tensor.layout import Bucket
from apex._ops.multi_tensor.rule import Measures, Rule, Scalar
from apex._ops.multi_tensor.workspace import Workspace
from apex._runtime.upload import is_capturing, upload


class KernelRunner:
    """Serves one set of tensors, given by their addresses, on the stream that is current when it is made."""

    _partials: Tensor | None = None

    def __init__(self, bucket: Bucket, addresses: list[list[int]]) -> None:
        import apex._kernels.launch.launcher as launcher

        self._bucket, device = bucket, bucket.device
        # Tables belong to the stream that filled them. Those made during a capture are filled only by its replays.
        stream = launcher.current_stream(device.index)
        self._tables: dict[Any, Any] = {} if is_capturing(device) else bucket.cache.setdefault(stream, {})
        # Gradients, which come first, move between a few sets of addresses. Groups of like shapes share a bucket.
        known, key = self._tables.setdefault("addresses", {}), (sum(addresses[0]), addresses[-1][0])
        before, self._addresses = known.get(key, (None, None))
        if before != addresses:
            self._check_allocated(addresses)
            if len(known) >= max(8, 1024 // len(bucket.sizes)):
                known.clear()
            self._addresses = upload(itertools.chain.from_iterable(addresses), device)
        known[key] = addresses, self._addresses  # also if equal: the very same lists compare at once next time

    def prepare(self, rule: Rule, space: Workspace, may_skip: bool, dithered: tuple[int, ...]) -> None:
        chunks = self._launch_of(rule, dithered)[1]
        if rule.measure in ("norm", "peak"):
            self._partials = torch.empty((rule.measured, chunks), dtype=torch.float32, device=self._bucket.device)
            space.reserve_small(self._bucket.device)

    def run(
        self,
        rule: Rule,
        scalars: tuple[Scalar, ...],
        per_tensor: Sequence[Tensor],
        skip: Tensor | None,
        flag: Tensor | None,
        wanted: tuple[bool, bool],
        dither: Dither | None,
    ) -> Measures:
        device, count = self._bucket.device, len(self._bucket.sizes)
        dithered, noise = ((), None) if dither is None else (dither.columns, (dither.starts, dither.step))
        kernel, chunks, owners, table = self._launch_of(rule, dithered)
        arguments = (owners, table, self._addresses, count, scalars or (0.0,), tuple(per_tensor) or None, noise, skip)
        if rule.measure in (None, "finite"):
            kernel.apply(device, chunks, *arguments, flag, None)
            return Measures(None, None)
        partials = self._partials
        if partials is None or partials.shape != (rule.measured, chunks):
            partials = torch.empty((rule.measured, chunks), dtype=torch.float32, device=device)
        each = partials.new_empty((rule.measured, count)) if wanted[0] else None
        total = partials.new_empty(rule.measured) if wanted[1] else None
        kernel.apply(device, chunks, *arguments, None, partials)
        kernel.combine(partials, table, count, each, total, flag)
        return Measures(each, total)

    def _launch_of(self, rule: Rule, dithered: tuple[int, ...]) -> tuple[Any, int, Tensor, Tensor]:
        """The kernel, how many chunks it has, and its two tables."""
        bucket = self._bucket
        if (kernel := bucket.cache.get((rule, dithered))) is None:
            from apex._kernels.multi_tensor.passes import Pass

            accesses = (rule.reads, rule.writes, dithered, bucket.coded, bucket.has_remainders)
            kernel = Pass(rule.kernel, bucket.dtypes, *accesses, rule.measure)
            bucket.cache[rule, dithered] = kernel
        chunks, table, owners = self._tables.get(kernel.chunk) or self._cut_into_chunks(kernel.chunk)
        return kernel, chunks, table, owners

    def _cut_into_chunks(self, chunk: int) -> tuple[int, Tensor, Tensor]:
        from apex._kernels.launch.ranges import stands_for

        bucket = self._bucket
        firsts = list(itertools.accumulate((-(-size // chunk) for size in bucket.sizes), initial=0))
        table = upload(firsts + bucket.sizes + bucket.positions, bucket.device)
        stands_for(table, sum(bucket.sizes))
        numbers = torch.arange(firsts[-1], device=bucket.device)
        owners = torch.searchsorted(table[1 : len(firsts)], numbers, right=True, out_int32=True)
        self._tables[chunk] = firsts[-1], owners, table
        return self._tables[chunk]

    def _check_allocated(self, addresses: list[list[int]]) -> None:
        if any(0 in itertools.compress(column, self._bucket.sizes) for column in addresses):
            raise RuntimeError(
                "a tensor's storage has been freed, as sharding libraries do. Gather it before this call."
            )
