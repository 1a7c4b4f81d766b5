"""Checks lists of tensors, and sorts them into buckets that one launch can serve. Addresses play no part here."""

import collections
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._ops.multi_tensor import codes
from apex._ops.multi_tensor.rule import Columns
from apex._runtime.torch_private import holds_its_values, is_lazy_zero
from apex._runtime.torch_private.shortcuts import addresses_of, metadata_guard

_ACCEPTED = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int16)


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    has_storage: bool
    is_lazy: bool  # a negation or zeros, which foreach operators cannot take, so that it needs a copy


@dataclass
class Bucket:
    """The positions in the lists that share a device and dtypes."""

    device: torch.device
    dtypes: tuple[torch.dtype | None, ...]
    has_storage: bool
    coded: tuple[int, ...]  # the lists that hold 8-bit moments
    positions: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    cache: dict[Any, Any] = field(default_factory=dict)  # whatever either path derives from the above

    @functools.cached_property
    def suits_kernels(self) -> bool:
        return self.has_storage and torch.float64 not in self.dtypes

    @property
    def has_remainders(self) -> bool:
        return self.dtypes[-1] == torch.int16

    def select(self, column: Any) -> Any:
        return column if len(column) == len(self.positions) else [column[i] for i in self.positions]


class Layout:
    def __init__(self, columns: Columns, headers: Sequence[Tensor] | None = None) -> None:
        present = [i for i, column in enumerate(columns) if column is not None]
        self.restrided: dict[tuple[int, int], tuple[int, ...]] = {}  # (list, position): strides of the copy it needs
        self.overlapping: set[int] = set()  # lists that cannot be written
        self.reshaped: set[int] = set()  # positions whose tensors pair up as flat vectors; empty ones too
        buckets: dict[Any, Bucket] = {}
        verdicts: dict[Any, Any] = {}
        for position, tensors in enumerate(zip(*[columns[i] for i in present])):
            row = tuple(_describe(tensor, i, position) for i, tensor in zip(present, tensors))
            if row not in verdicts:
                _check_row(row, present, position)
                dtypes = dict(zip(present, (entry.dtype for entry in row)))
                has_storage = all(entry.has_storage for entry in row)
                coded = tuple(i for i in (codes.FIRST, codes.SECOND) if headers and dtypes.get(i) == torch.uint8)
                key = (row[0].device, tuple(map(dtypes.get, range(len(columns)))), has_storage, coded)
                verdicts[row] = buckets.setdefault(key, Bucket(*key)), list(_misfits(row, map(present.index, coded)))
            bucket, misfits = verdicts[row]
            if headers and bucket.coded:
                _check_headers(headers[position], tensors[0], position)
            bucket.positions.append(position)
            bucket.sizes.append(tensors[0].numel())
            for slot, strides in misfits:
                self.restrided[present[slot], position] = strides
                if any(stride == 0 and size > 1 for size, stride in zip(row[slot].shape, row[slot].strides)):
                    self.overlapping.add(present[slot])
            if not bucket.sizes[-1] or any(entry.shape != row[0].shape for entry in row):
                self.reshaped.add(position)
        self.buckets = list(buckets.values())
        self.has_int16 = any(torch.int16 in bucket.dtypes for bucket in self.buckets)
        self.has_storage = all(entry.has_storage for row in verdicts for entry in row)


def _describe(tensor: Any, column: int, position: int) -> _Entry:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"entry {position} of tensor list {column} is a {type(tensor).__name__}, not a tensor.")
    if tensor.layout != torch.strided:
        raise RuntimeError(
            f"entry {position} of tensor list {column} is sparse, but fused operations need dense tensors. "
            "For sparse gradients, use torch.optim.SparseAdam or torch.optim.SGD."
        )
    has_storage = holds_its_values(tensor)
    is_lazy = not has_storage and (tensor.is_neg() or is_lazy_zero(tensor))
    return _Entry(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, has_storage, is_lazy)


def _check_row(row: tuple[_Entry, ...], present: list[int], position: int) -> None:
    first = row[0]
    for column, entry in zip(present, row):
        name, other = f"entry {position} of tensor list {column}", f"its partner in list {present[0]}"
        if entry.dtype not in _ACCEPTED:
            raise RuntimeError(f"{name} has dtype {entry.dtype}, but it must be float16, bfloat16, float32 or float64.")
        if torch.Size(entry.shape).numel() != torch.Size(first.shape).numel():
            raise RuntimeError(f"{name} has shape {tuple(entry.shape)}, but {other} has {tuple(first.shape)}.")
        if entry.device != first.device:
            raise RuntimeError(f"{name} is on {entry.device}, but {other} is on {first.device}.")


def _check_headers(headers: Tensor, partner: Tensor, position: int) -> None:
    wanted = (codes.header_count(partner.numel()),), torch.int32, partner.device
    if (found := (tuple(headers.shape), headers.dtype, headers.device)) != wanted or not headers.is_contiguous():
        raise RuntimeError(f"the headers of the 8-bit moments at position {position} are {found}, not {wanted}.")


def _misfits(row: tuple[_Entry, ...], coded: Iterable[int]) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The entries whose memory order is not that of the others of their shape, with the strides that would be.

    Codes keep theirs, which their headers follow.
    """
    orders = [_dense_strides(entry) for entry in row]
    fixed = [orders[slot] for slot in coded]
    if None in fixed or len(set(fixed)) > 1:
        raise RuntimeError(
            "8-bit moments have been laid out anew, which loses their blocks. Move them by state_dict()."
        )
    for slot, entry in enumerate(row):
        peers: Any = fixed or [
            order for order, other in zip(orders, row) if order is not None and other.shape == entry.shape
        ]
        if orders[slot] is None and not peers:
            yield slot, torch.empty(entry.shape, device="meta").stride()
        elif orders[slot] != (usual := max(peers, key=peers.count)):
            yield slot, usual


def _dense_strides(entry: _Entry) -> tuple[int, ...] | None:
    """The strides, with the meaningless ones set to 1; None if there are gaps or overlaps."""
    if entry.is_lazy:
        return None
    if 0 in entry.shape:
        return (1,) * len(entry.shape)
    expected = 1
    for stride, size in sorted(zip(entry.strides, entry.shape)):
        if size > 1 and stride != expected:
            return None
        expected *= size
    return tuple(stride if size > 1 else 1 for stride, size in zip(entry.strides, entry.shape))


class _Known(NamedTuple):
    layout: Layout
    guards: list[Callable[..., bool]]
    addresses: list[list[int]]  # where the tensors of each list were last
    positions: list[int]


class LayoutCache:
    """Remembers layouts, and recognises their lists by all their metadata, never by identity or address."""

    # A cost of 1 is about 16 bytes. The oldest layouts go when the budget is spent, but a step's few always stay.
    BUDGET, LEAST_COST, ALWAYS_KEPT = 2**22, 2**12, 16

    def __init__(self) -> None:
        self._by_key: dict[Any, list[_Known]] = {}
        self._by_age: collections.deque[tuple[Any, int]] = collections.deque()
        self._cost = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._by_age)

    def find(self, key: Any, lists: Columns) -> tuple[Layout, list[list[int]]] | None:
        """The layout and the addresses. Each list's are read right after its guard has brought it into the cache."""
        for layout, guards, last, positions in reversed(self._by_key.get(key, ())):
            addresses = []
            for guard, tensors, known in zip(guards, lists, last):
                if not guard(*tensors):
                    break
                addresses.append(addresses_of(tensors, known, positions))
            else:
                last[:] = addresses
                return layout, addresses
        return None

    def add(self, key: Any, lists: Columns, layout: Layout) -> None:
        if not layout.has_storage or any(len(set(map(id, tensors))) < len(tensors) for tensors in lists):
            return  # no guard accepts a list that repeats a tensor
        elements = sum(sum(bucket.sizes) for bucket in layout.buckets)
        cost = max(self.LEAST_COST, elements // 2048 + 32 * len(lists) * len(lists[0]))
        count = len(lists[0])
        known = _Known(layout, list(map(metadata_guard, lists)), [[0] * count] * len(lists), list(range(count)))
        with self._lock:
            self._by_key[key] = [*self._by_key.get(key, ()), known]
            self._by_age.append((key, cost))
            self._cost += cost
            while self._cost > self.BUDGET and len(self._by_age) > self.ALWAYS_KEPT:
                key, cost = self._by_age.popleft()
                self._cost -= cost
                if remaining := self._by_key.pop(key)[1:]:
                    self._by_key[key] = remaining
