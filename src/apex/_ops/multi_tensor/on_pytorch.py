"""Runs a rule over one bucket with its PyTorch twin, a bounded batch of tensors at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor import codes, foreach, formats
from apex._ops.multi_tensor.formats import Dither
from apex._ops.multi_tensor.layout import Bucket
from apex._ops.multi_tensor.rule import Columns, Measures, Rule, Scalar, Work
from apex._ops.multi_tensor.workspace import Workspace, padded
from apex._runtime.torch_private import is_plain_eager

# Elements per batch, which bounds the temporaries. A CPU's batch stays in its cache; a GPU's repays the launches.
_CPU_BATCH, _GPU_BATCH = 2**18, 2**25
_SCALAR_BYTES = 256


class TwinRunner:
    def __init__(self, bucket: Bucket, columns: Columns, headers: Any, reshaped: set[int], visible: bool) -> None:
        self._headers = headers
        self._bucket, self._columns, self._reshaped, self._visible = bucket, columns, reshaped, visible
        self._dtype = torch.float64 if torch.float64 in bucket.dtypes else torch.float32
        self._space = Workspace()

    def prepare(self, rule: Rule, space: Workspace, may_skip: bool, dithered: tuple[int, ...]) -> None:
        bucket = self._bucket
        if not (bucket.has_storage and is_plain_eager()):
            return
        may_skip = may_skip and bucket.device.type != "cpu"
        _, batch, largest = self._batches()
        size = (len(self._copied(rule, may_skip)) + rule.spares) * batch * self._dtype.itemsize
        if bucket.has_remainders or dithered or may_skip:
            size += largest * formats.BYTES_PER_ELEMENT
        if bucket.coded:
            size += largest * codes.BYTES_PER_ELEMENT + codes.BYTES_PER_TENSOR
        space.reserve(bucket.device, size + _SCALAR_BYTES)
        space.reserve_small(bucket.device)
        self._space = space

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
        bucket, is_skipped = self._bucket, False
        if bucket.device.type == "cpu":
            scalars, is_skipped, skip = tuple(map(float, scalars)), skip is not None and bool(skip.item()), None
        # On a GPU, reading the flag would make the host wait. So the rule works on copies, which may then be dropped.
        keep = None if skip is None else skip.reshape(()) != 0
        copied = self._copied(rule, keep is not None)
        batches = [] if is_skipped else self._batches()[0] if copied or rule.spares else [bucket.positions]
        scalars = tuple(s.reshape(()).to(self._dtype) if isinstance(s, Tensor) else s for s in scalars)
        measured = []
        for positions in batches:
            vectors = [self._take(vector, positions) for vector in per_tensor]
            measured.append(self._run_batch(rule, positions, copied, (*scalars, *vectors), keep, dither))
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

    def _copied(self, rule: Rule, may_skip: bool) -> list[int]:
        """The lists that the twin gets as copies."""
        if not rule.computes:
            return []
        dtypes, protected = self._bucket.dtypes, (*rule.scratch, *(rule.writes if may_skip else ()))
        return [i for i in rule.reads if dtypes[i] is not None and (dtypes[i] != self._dtype or i in protected)]

    def _run_batch(
        self, rule: Rule, positions: list[int], copied: list[int], arguments: Any, keep: Any, dither: Dither | None
    ) -> Sequence[Tensor]:
        space, self._space.used = self._space, 0
        stored = {i: self._gather(i, positions, rule) for i in {*rule.reads, *rule.writes} if self._bucket.dtypes[i]}
        read = [stored.get(i) if i in rule.reads else None for i in range(len(self._columns))]
        work = Work(read, stored[rule.reads[0]], self._dtype, space)
        for i in copied:
            work[i] = work.spare()
            if i == 1 and self._bucket.has_remainders:
                start = space.used
                for value, high, low in zip(work[1], stored[1], self._gather(-1, positions, rule)):
                    value.copy_(formats.join(high, low, space))
                    space.used = start
            elif i not in self._bucket.coded:
                torch._foreach_copy_(work[i], stored[i])
        if coded := [i for i in self._bucket.coded if i in copied]:
            self._decode(coded, stored, work, positions)
        results, measured = rule.twin(work, *arguments)
        changed = [i for i in rule.writes if i in stored and (results[i] is not stored[i] or coded)]
        if keep is not None or dither is not None or self._bucket.has_remainders:
            start = space.used
            for index, position in enumerate(positions):
                row = {i: (stored[i][index], results[i][index]) for i in changed}
                self._store(row, position, keep, dither)
                space.used = start
        else:
            for i in changed:
                torch._foreach_copy_(stored[i], results[i])
        return measured

    def _decode(self, coded: list[int], stored: dict[int, Any], work: Work, positions: list[int]) -> None:
        space, start = self._space, self._space.used
        for index, position in enumerate(positions):
            headers, m, v = self._headers[position], work[codes.FIRST][index], work[codes.SECOND][index]
            if codes.SECOND in coded:
                codes.decode_second(stored[codes.SECOND][index], headers, v, space)
            if codes.FIRST in coded:
                codes.decode_first(stored[codes.FIRST][index], headers, v, m, space)
            space.used = start

    def _store(self, row: dict[int, tuple[Tensor, Tensor]], position: int, keep: Any, dither: Dither | None) -> None:
        """Write one position's results, each in the format of its list."""
        space, noise = self._space, None
        if dither is not None:
            noise = formats.noise_like(row[dither.columns[0]][1], dither.starts[position], dither.step, space)
        ready: dict[int, Tensor] = {}
        if coded := row.keys() & self._bucket.coded:
            m = row[codes.FIRST][1] if codes.FIRST in coded else None
            ready, headers = codes.encode(m, row[codes.SECOND][1], codes.SECOND in coded, noise, space)
            row[-1] = self._headers[position], headers
        start = space.used
        for i, (target, value) in row.items():
            if i in ready:
                value = ready[i]
            elif target.dtype == torch.int16:
                value = formats.low_half(row[1][1], space)
            elif i == 1 and self._bucket.has_remainders:
                value = formats.high_half(value, space=space)
            elif dither is not None and noise is not None and i in dither.columns:
                value = formats.dithered(value, noise, i, space)
            if keep is None:
                target.copy_(value)
            else:
                value = value if value.dtype == target.dtype else space.like(target, target.dtype).copy_(value)
                torch.where(keep, target, value, out=target)
            space.used = start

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

    def _batches(self) -> tuple[list[list[int]], int, int]:
        """The positions of each batch, and how many elements the largest batch and the largest tensor take up."""
        bucket = self._bucket
        if "batches" not in bucket.cache:
            limit = _CPU_BATCH if bucket.device.type == "cpu" else _GPU_BATCH
            batches: list[dict[int, int]] = []
            filled = limit
            for position, size in zip(bucket.positions, bucket.sizes):
                if filled + size > limit or not batches:
                    batches.append({})
                    filled = 0
                batches[-1][position] = size
                filled += size
            most = max(padded(batch.values()) for batch in batches)
            bucket.cache["batches"] = list(map(list, batches)), most, padded([max(bucket.sizes)])
        return bucket.cache["batches"]
