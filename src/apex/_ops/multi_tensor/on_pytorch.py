"""Runs a rule over one bucket with its PyTorch twin, a bounded batch of tensors at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor import foreach, formats
from apex._ops.multi_tensor.formats import Dither
from apex._ops.multi_tensor.layout import Bucket
from apex._ops.multi_tensor.rule import Columns, Measures, Rule, Scalar

# Elements per batch, which bounds the temporaries. A CPU's batch stays in its cache; a GPU's repays the launches.
_CPU_BATCH, _GPU_BATCH = 2**18, 2**25


class TwinRunner:
    def __init__(self, bucket: Bucket, columns: Columns, reshaped: set[int], visible: bool) -> None:
        self._bucket, self._columns, self._reshaped, self._visible = bucket, columns, reshaped, visible
        self._dtype = torch.float64 if torch.float64 in bucket.dtypes else torch.float32

    @torch.no_grad()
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
        bucket = self._bucket
        copies = any(bucket.dtypes[i] not in (self._dtype, None) for i in rule.reads) or skip is not None
        batches = self._batches() if copies or rule.scratch or rule.has_temporaries else [bucket.positions]
        if bucket.device.type == "cpu":
            scalars = tuple(map(float, scalars))
            batches, skip = [] if skip is not None and skip.item() else batches, None
        scalars = tuple(s.reshape(()).to(self._dtype) if isinstance(s, Tensor) else s for s in scalars)
        measured = []
        for positions in batches:
            vectors = [self._take(vector, positions) for vector in per_tensor]
            measured.append(self._run_batch(rule, positions, (*scalars, *vectors), skip, dither))
        if rule.measure is None or (rule.measure == "finite" and flag is None):
            return Measures(None, None)
        if batches:
            each = torch.stack([torch.cat(parts) for parts in zip(*measured)])
        else:
            each = torch.zeros((rule.measured, len(bucket.sizes)), dtype=self._dtype, device=bucket.device)
        total = foreach.combine(each, rule.measure) if wanted[1] else None
        if flag is not None:
            flag.masked_fill_(~(each if total is None else total).isfinite().all(), 1)
        return Measures(each, total)

    def _run_batch(
        self, rule: Rule, positions: list[int], arguments: Any, skip: Tensor | None, dither: Dither | None
    ) -> Sequence[Tensor]:
        stored = {i: self._gather(i, positions, rule) for i in {*rule.reads, *rule.writes} if self._bucket.dtypes[i]}
        work: list[Any] = [None] * len(self._columns)
        for i in stored.keys() & rule.reads:
            must_copy = i in rule.scratch or (skip is not None and i in rule.writes)
            if i == 1 and self._bucket.has_remainders:
                halves = zip(stored[1], self._gather(-1, positions, rule))
                work[1] = [formats.join(high, low).to(self._dtype) for high, low in halves]
            elif must_copy or self._bucket.dtypes[i] != self._dtype:
                work[i] = [tensor.to(self._dtype, copy=True) for tensor in stored[i]]
            else:
                work[i] = stored[i]
        results, measured = rule.twin(work, *arguments)
        results = self._encoded(list(results), rule, positions, dither)
        for i in rule.writes:
            if i in stored and results[i] is not stored[i]:
                new = results[i]
                if skip is not None:  # on a GPU, so reading it would make the host wait
                    keep = skip.reshape(()) != 0
                    new = [torch.where(keep, old, tensor.to(old.dtype)) for old, tensor in zip(stored[i], new)]
                torch._foreach_copy_(stored[i], new)
        return measured

    def _encoded(self, results: list[Any], rule: Rule, positions: list[int], dither: Dither | None) -> list[Any]:
        if self._bucket.has_remainders and 1 in rule.writes:
            results[1], results[-1] = list(map(formats.high_half, results[1])), list(map(formats.low_half, results[1]))
        if dither is not None:
            firsts = zip(results[dither.columns[0]], positions)
            noise = [formats.noise_like(tensor, dither.starts[position], dither.step) for tensor, position in firsts]
            for i in dither.columns:
                results[i] = [formats.dithered(tensor, bits, i) for tensor, bits in zip(results[i], noise)]
        return results

    def _gather(self, column: int, positions: list[int], rule: Rule) -> list[Tensor]:
        tensors = list(map(self._columns[column].__getitem__, positions))
        if not self._visible and column in rule.writes:
            tensors = [tensor.data for tensor in tensors]
        if self._reshaped:
            tensors = [t.as_strided([t.numel()], [1]) if i in self._reshaped else t for i, t in zip(positions, tensors)]
        return tensors

    def _take(self, vector: Tensor, positions: list[int]) -> Tensor:
        if positions[-1] - positions[0] + 1 == len(positions):
            return vector[positions[0] : positions[-1] + 1].to(self._dtype)
        return torch.stack([vector[i] for i in positions]).to(self._dtype)

    def _batches(self) -> list[list[int]]:
        bucket = self._bucket
        if "batches" not in bucket.cache:
            limit = _CPU_BATCH if bucket.device.type == "cpu" else _GPU_BATCH
            batches: list[list[int]] = []
            filled = limit
            for position, size in zip(bucket.positions, bucket.sizes):
                if filled + size > limit or not batches:
                    batches.append([])
                    filled = 0
                batches[-1].append(position)
                filled += size
            bucket.cache["batches"] = batches
        return bucket.cache["batches"]
