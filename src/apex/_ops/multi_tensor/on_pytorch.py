"""Runs a rule over one bucket with its PyTorch twin, a bounded batch of tensors at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor import foreach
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
    ) -> Measures:
        bucket = self._bucket
        copies = any(bucket.dtypes[i] not in (self._dtype, None) for i in rule.reads) or skip is not None
        batches = self._batches() if copies or rule.has_temporaries else [bucket.positions]
        if bucket.device.type == "cpu":
            scalars = tuple(map(float, scalars))
            batches, skip = [] if skip is not None and skip.item() else batches, None
        scalars = tuple(s.reshape(()).to(self._dtype) if isinstance(s, Tensor) else s for s in scalars)
        measured = []
        for positions in batches:
            vectors = [self._take(vector, positions) for vector in per_tensor]
            measured.append(self._run_batch(rule, positions, (*scalars, *vectors), skip))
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

    def _run_batch(self, rule: Rule, positions: list[int], arguments: Any, skip: Tensor | None) -> Sequence[Tensor]:
        stored = {i: self._gather(i, positions, rule) for i in {*rule.reads, *rule.writes} if self._bucket.dtypes[i]}
        work: list[Any] = [None] * len(self._columns)
        for i in stored.keys() & rule.reads:
            must_copy = i in rule.scratch or (skip is not None and i in rule.writes)
            if must_copy or self._bucket.dtypes[i] != self._dtype:
                work[i] = [tensor.to(self._dtype, copy=True) for tensor in stored[i]]
            else:
                work[i] = stored[i]
        results, measured = rule.twin(work, *arguments)
        for i in rule.writes:
            if i in stored and results[i] is not stored[i]:
                new = results[i]
                if skip is not None:  # on a GPU, so reading it would make the host wait
                    keep = skip.reshape(()) != 0
                    new = [torch.where(keep, old, tensor.to(old.dtype)) for old, tensor in zip(stored[i], new)]
                torch._foreach_copy_(stored[i], new)
        return measured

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
