"""Applies rules to lists of tensors: checks first, then each bucket on the path that the gate chooses for it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor import foreach, shards
from apex._ops.multi_tensor.formats import Dither
from apex._ops.multi_tensor.layout import Bucket, Layout, LayoutCache
from apex._ops.multi_tensor.on_kernels import KernelRunner
from apex._ops.multi_tensor.on_pytorch import TwinRunner
from apex._ops.multi_tensor.rule import Columns, Measures, Rule, Scalar
from apex._ops.multi_tensor.workspace import Workspace
from apex._runtime import gate
from apex._runtime.torch_private import is_plain_eager
from apex._runtime.upload import upload

LAYOUTS = LayoutCache()
_PLAIN = {float, int, bool, type(None)}  # quicker to rule out than a tensor is to recognise


class TensorLists:
    """Equally long lists whose i-th tensors belong together. Making one checks them and changes nothing.

    Tensors of one shape pair up by index, whatever their strides; tensors of different shapes pair up in memory order.
    Autograd learns of writes only to the lists named in `visible`. Use the object at once: it remembers addresses.

    With `has_remainders`, the last list holds the low halves of list 1. With `headers`, uint8 in lists 2 and 3 is the
    format of `codes`, and writing it needs a `dither`. The measures of DTensors, and of the parts that `splits`
    describes, are those of the whole tensors, which makes measuring collective.
    """

    dither: Dither | None = None  # may be set before `prepare` and `apply`

    @gate.never_compiled
    def __init__(
        self,
        columns: Columns,
        visible: tuple[int, ...] = (),
        has_remainders: bool = False,
        splits: shards.Splits | None = None,
        headers: Sequence[Tensor] | None = None,
    ) -> None:
        self.columns, self._visible, self.has_remainders, self._splits = columns, visible, has_remainders, splits
        self._originals, self.headers = columns, headers
        lists = self._lists()
        self.count = len(lists[0])
        lengths = tuple([None if column is None else len(column) for column in (*columns, headers)])
        if lengths.count(self.count) != len(lists):
            raise RuntimeError(f"the tensor lists must be equally long, but their lengths are {list(map(len, lists))}.")
        self._layout, addresses = self._find_layout(lengths, lists) if self.count else (Layout(columns), None)
        if self._layout.has_int16 and not has_remainders:
            raise RuntimeError("a tensor has dtype torch.int16, but it must be float16, bfloat16, float32 or float64.")
        buckets = () if self._layout.restrided else self._layout.buckets
        self._runners = [self._runner_for(bucket, addresses) for bucket in buckets]

    def _lists(self) -> list[Any]:
        return [column for column in (*self.columns, self.headers) if column is not None]

    def dtypes(self, column: int) -> set[Any]:
        return {bucket.dtypes[column] for bucket in self._layout.buckets}

    @gate.never_compiled
    def prepare(
        self,
        rule: Rule,
        space: Workspace,
        scalars: Sequence[Scalar],
        per_tensor: Sequence[Tensor],
        skip: Tensor | None,
        flag: Tensor | None,
    ) -> None:
        """Raise what `apply` would, and allocate what it will need."""
        self._check(rule, per_tensor, (*scalars, skip, flag))
        if self._layout.restrided:
            self._copies.dither = self.dither
            self._copies.prepare(rule, space, scalars, per_tensor, skip, flag)
        for bucket, runner in zip(self._layout.buckets, self._runners):
            dithered = () if self.dither is None else _dithered_in(bucket, rule, self.dither)
            runner.prepare(rule, space, skip is not None, dithered)

    @gate.never_compiled
    def apply(
        self,
        rule: Rule,
        *scalars: Scalar,
        per_tensor: Sequence[Tensor] = (),
        skip: Tensor | None = None,
        flag: Tensor | None = None,
        each: bool = False,
        total: bool = False,
    ) -> Measures:
        """Apply `rule`, unless `skip` is non-zero. `flag` is set to 1 if a measure is not finite.

        The vectors in `per_tensor` hold one more scalar for each tensor. `each` and `total` ask for the measures.
        """
        self._check(rule, per_tensor, (*scalars, skip, flag))
        return self.apply_checked(rule, scalars, per_tensor, skip, flag, each, total)

    def apply_checked(
        self,
        rule: Rule,
        scalars: Sequence[Scalar],
        per_tensor: Sequence[Tensor],
        skip: Tensor | None,
        flag: Tensor | None,
        each: bool,
        total: bool,
    ) -> Measures:
        if not self._splits or rule.measure is None:
            return self._apply_here(rule, scalars, per_tensor, skip, flag, each, total)
        if rule.measure == "finite":
            found = self._apply_here(rule, scalars, per_tensor, skip, flag, False, False)
            if flag is not None:
                shards.share_flag(flag, self._splits)
            return found
        parts = self._apply_here(rule, scalars, per_tensor, skip, None, True, False).each
        return _with_total(shards.measures_of_wholes(parts, rule.measure, self._splits), rule, flag)

    def _apply_here(
        self,
        rule: Rule,
        scalars: Sequence[Scalar],
        per_tensor: Sequence[Tensor],
        skip: Tensor | None,
        flag: Tensor | None,
        each: bool,
        total: bool,
    ) -> Measures:
        if self._layout.restrided:
            return self._apply_to_copies(
                rule, scalars, per_tensor=per_tensor, skip=skip, flag=flag, each=each, total=total
            )
        buckets, found = self._layout.buckets, []
        wanted = (each, total) if len(buckets) == 1 else (each or total, False)
        for bucket, runner in zip(buckets, self._runners):
            device = bucket.device
            local_flag = flag if flag is None or flag.device == device else flag.new_zeros(1, device=device)
            local_skip = skip if skip is None or skip.device == device else skip.to(device)
            if _PLAIN.issuperset(map(type, scalars)):
                values: tuple[Scalar, ...] = tuple(map(float, scalars))
            else:
                values = tuple([float(s) if type(s) in _PLAIN else _as_scalar(s, device) for s in scalars])
            vectors = per_tensor and [_as_vector(vector, device) for vector in per_tensor]
            dither = self.dither and _dither_in(bucket, rule, self.dither)
            found.append(runner.run(rule, values, vectors, local_skip, local_flag, wanted, dither))
            if flag is not None and local_flag is not None and local_flag is not flag:
                flag.masked_fill_(local_flag.reshape(()).to(flag.device) != 0, 1)
        for i in self._visible:
            if i in rule.writes and self._originals[i]:
                torch.autograd.graph.increment_version(self._originals[i])
        if len(buckets) == 1:
            return found[0]
        return self._merge(rule, found, flag) if each or total else Measures(None, None)

    def _find_layout(self, lengths: tuple[Any, ...], lists: Columns) -> tuple[Layout, list[list[int]] | None]:
        first = lists[0][0]
        key = (lengths, getattr(first, "shape", None), getattr(first, "dtype", None))
        if found := LAYOUTS.find(key, lists):
            return found
        if self._splits is None and (local := shards.local_shards(self.columns)) is not None:
            self.columns, self._splits = local
            return self._find_layout(lengths, self._lists())
        layout = Layout(self.columns, self.headers)
        LAYOUTS.add(key, lists, layout)
        return layout, None

    def _runner_for(self, bucket: Bucket, addresses: list[list[int]] | None) -> Any:
        if not (bucket.suits_kernels and is_plain_eager() and gate.kernels_run_on(bucket.device)):
            return TwinRunner(bucket, self.columns, self.headers, self._layout.reshaped, bool(self._visible))
        if addresses is None:
            lists = map(bucket.select, self._lists())
            return KernelRunner(bucket, [list(map(Tensor.data_ptr, tensors)) for tensors in lists])
        return KernelRunner(
            bucket, addresses if len(bucket.positions) == self.count else list(map(bucket.select, addresses))
        )

    def _check(self, rule: Rule, per_tensor: Sequence[Tensor], scalars: Sequence[Any]) -> None:
        for scalar in () if _PLAIN.issuperset(map(type, scalars)) else scalars:
            if type(scalar) not in _PLAIN and isinstance(scalar, Tensor) and scalar.numel() != 1:
                raise RuntimeError(f"a flag or scalar argument must have one element, not shape {tuple(scalar.shape)}.")
        for vector in per_tensor:
            if vector.numel() != self.count:
                raise RuntimeError(f"a per-tensor argument has {vector.numel()} entries for {self.count} tensors.")
        if self._layout.overlapping and not self._layout.overlapping.isdisjoint(rule.writes):
            raise RuntimeError("a tensor to be written is expanded, so its elements share memory. Clone it first.")

    @functools.cached_property
    def _copies(self) -> "TensorLists":
        """These lists, with room for a dense copy in the place of each tensor that needs one."""
        columns = [column and list(column) for column in self.columns]
        for (i, position), strides in self._layout.restrided.items():
            tensor = columns[i][position]
            columns[i][position] = tensor.detach().new_empty_strided(tensor.shape, strides)
        return TensorLists(columns, self._visible, self.has_remainders, headers=self.headers)

    @torch.no_grad()
    def _apply_to_copies(self, rule: Rule, scalars: Sequence[Scalar], **options: Any) -> Measures:
        columns, self._copies.dither = self._copies.columns, self.dither
        for i, position in self._layout.restrided:
            columns[i][position].copy_(self.columns[i][position])
        measures = self._copies.apply(rule, *scalars, **options)
        for i, position in self._layout.restrided:
            if i in rule.writes:
                tensor = self.columns[i][position]
                (tensor if i in self._visible else tensor.data).copy_(columns[i][position])
        return measures

    def _merge(self, rule: Rule, found: list[Measures], flag: Tensor | None) -> Measures:
        """The measures of several buckets, or of none, in the order of the lists."""
        buckets = self._layout.buckets
        if not buckets:
            nothing = torch.zeros((rule.measured, 1), dtype=torch.float32, device=None if flag is None else flag.device)
            return Measures(nothing[:, :0], nothing[:, 0])
        device = buckets[0].device
        positions = [position for bucket in buckets for position in bucket.positions]
        order = upload(sorted(range(self.count), key=positions.__getitem__), device)
        each = torch.cat([measures.each.to(device) for measures in found], 1).index_select(1, order)
        return _with_total(each, rule, flag)


def _with_total(each: Tensor, rule: Rule, flag: Tensor | None) -> Measures:
    total = foreach.combine(each, rule.measure or "")
    if flag is not None:
        flag.masked_fill_(~total.isfinite().all().to(flag.device), 1)
    return Measures(each, total)


def _dithered_in(bucket: Bucket, rule: Rule, dither: Dither) -> tuple[int, ...]:
    written = [i for i in dither.columns if i in rule.writes]
    return tuple([i for i in written if bucket.dtypes[i] == torch.bfloat16 or i in bucket.coded])


def _dither_in(bucket: Bucket, rule: Rule, dither: Dither) -> Dither | None:
    if not (columns := _dithered_in(bucket, rule, dither)):
        return None
    return Dither(columns, _as_vector(dither.starts, bucket.device), _as_scalar(dither.step, bucket.device))


def _as_scalar(value: Any, device: torch.device) -> Scalar:
    if not isinstance(value, Tensor) or value.is_cpu:
        return float(value)
    return value if value.device == device else value.to(device)


def _as_vector(vector: Tensor, device: torch.device) -> Tensor:
    is_ready = vector.device == device and vector.stride() == (1,)
    return vector if is_ready else vector.to(device).contiguous().view(-1)
