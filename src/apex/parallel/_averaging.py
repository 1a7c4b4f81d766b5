"""Replaces a module's gradients by their sums or means over all ranks, while backward is still running."""

import functools
import operator
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from apex._distributed.agreement import largest_on_any_rank
from apex._distributed.buckets import EndOfBackward, FlatLayout, Schedule, grouped, partition, watch_gradient
from apex._distributed.collectives import all_reduce, wait_for
from apex._distributed.flat import flat_views
from apex._distributed.streams import Streams
from apex._ops import scaling
from apex._runtime.precision import HALF_DTYPES
from apex._runtime.torch_private import parameters_of

_BUFFER_ORDER = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LAST_BUCKETS = (2**17, 2**19, 2**21)  # elements
_LARGEST_ON_CPU = 2**22  # gloo sums each bucket on one thread, so a large one would leave the other idle
_DENSE = 1  # the kind of a gradient. 0 is none, and 1 + n is sparse in n dimensions


class Options(NamedTuple):
    """Each gradient becomes after·Σ(before·gradient)."""

    before: float = 1.0
    after: float = 1.0
    in_float32: bool = False
    bucket_elements: float = 1e7
    overlaps: bool = False
    retains: bool = False


class Bucket:
    """Holds copies, so `.grad` stays as it is until the round ends, and a bucket can be sent again."""

    def __init__(self, indices: list[int], params: Sequence[Tensor], in_float32: bool) -> None:
        self.indices, self._params = indices, [params[index] for index in indices]
        layout, first = FlatLayout(self._params), self._params[0]
        dtype = torch.float32 if in_float32 and first.dtype in HALF_DTYPES else first.dtype
        self._flat = torch.zeros(layout.size, dtype=dtype, device=first.device)
        self._views = layout.views(self._flat)
        self._work: Any = None
        self._is_plain_cpu = first.is_cpu and dtype == first.dtype  # where the engine's checks cost more than copies

    def send(self, factor: float) -> None:
        self._wait()
        sources, targets = [], []
        for p, view in zip(self._params, self._views):
            if (grad := p.grad) is None:
                view.zero_()
            else:
                sources.append(grad if grad.layout is torch.strided else grad.to_dense())
                targets.append(view)
        self._scale(sources, targets, factor)
        self._work = all_reduce(self._flat, None, async_op=True)

    def receive(self, destinations: dict[int, Tensor], factor: float) -> None:
        self._wait()
        sources = [view for index, view in zip(self.indices, self._views) if index in destinations]
        self._scale(sources, [destinations[index] for index in self.indices if index in destinations], factor)

    def _wait(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            wait_for(work)

    def _scale(self, sources: list[Tensor], targets: list[Tensor], factor: float) -> None:
        if self._flat.is_complex():
            sources = [torch.view_as_real(source.resolve_conj()) for source in sources]
            targets = list(map(torch.view_as_real, targets))
        if not self._is_plain_cpu:
            scaling.scale(sources, targets, factor)
        elif factor == 1 and sources:
            torch._foreach_copy_(targets, sources)
        else:
            for source, target in zip(sources, targets):
                torch.mul(source, factor, out=target)


class Averager:
    """One round for each backward pass. A gradient that only other ranks have counts as zeros here."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        self.module, self.options, self.is_enabled = module, options, True
        self.retained: list[Tensor] = []
        self._end = EndOfBackward()
        self.lock = threading.RLock()  # autograd has a thread for each GPU
        self._params: list[Tensor] = []
        self._kinds: list[Any] = []
        self._unhook: list[Any] = []
        self._start_afresh()
        self.follow_module()

    def follow_module(self) -> None:
        """Take in parameters that have been added, replaced, moved or cast."""
        params = parameters_of(self.module)
        kinds = list(map(_KIND_OF, params))
        if kinds != self._kinds or not all(map(operator.is_, params, self._params)):
            for unhook in self._unhook:
                unhook()
            self._params, self._kinds = params, kinds
            self._unhook = [
                watch_gradient(self, p, functools.partial(_on_gradient, weakref.ref(self), index))
                for index, p in enumerate(params)
                if p.is_floating_point() or p.is_complex()
            ]
            self._start_afresh()
        self._is_followed = True

    def arrive(self, index: int, parameter: Tensor) -> None:
        if not self._end.is_awaited:
            if not self.is_enabled:
                return
            self._end.call(self._finish)
            if not self._is_followed:  # this pass did not go through the wrapper
                self.follow_module()
                index = next((i for i, p in enumerate(self._params) if p is parameter), -1)
            self._schedule.begin()
        if self.options.overlaps and index >= 0:
            self._streams.note(parameter.device)
            self._schedule.arrive(index, self._send)

    def _start_afresh(self) -> None:
        self._schedule = Schedule(None)
        self._streams = Streams()
        self._plan(set())

    def _plan(self, indices: set[int]) -> None:
        self._planned, self._buckets = indices, []  # frees the old ones first
        self._buckets = self._buckets_for(indices)
        self._schedule.plan([bucket.indices for bucket in self._buckets], len(self._params))

    def _buckets_for(self, indices: set[int]) -> list[Bucket]:
        params, options = self._params, self.options
        return [Bucket(members, params, options.in_float32) for members in self._partition(indices)]

    def _partition(self, indices: set[int]) -> list[list[int]]:
        """Nothing hides the last bucket's journey, so it is small, and those before it grow to the full size."""
        last_first = sorted(indices, key=lambda index: (-self._schedule.place_of(index), index))
        sizes, full = [shape.numel() for *_, shape in self._kinds], self.options.bucket_elements
        if self._params and self._params[0].is_cpu:
            full = min(full, _LARGEST_ON_CPU)
        growing = [min(size, full) for size in _LAST_BUCKETS] if self.options.overlaps else []
        return partition(last_first, sizes.__getitem__, lambda index: self._kinds[index][:2], *growing, full)[::-1]

    @torch.no_grad()
    def _send(self, number: int) -> None:
        self._streams.join()
        self._buckets[number].send(self.options.before)

    @torch.no_grad()
    def _finish(self) -> None:
        params, device = self._params, self._params[0].device
        self._streams.forget()
        self._is_followed = False
        grads = {index: grad for index, p in enumerate(params) if (grad := p.grad) is not None}
        kinds = dict.fromkeys(grads, _DENSE)
        sparse = {i: _DENSE + grad.sparse_dim() for i, grad in grads.items() if grad.layout is not torch.strided}
        kinds.update(sparse)
        is_unusual = bool(sparse) or grads.keys() != self._planned
        for index in sparse:
            del grads[index]
        if not self._schedule.finish(self._send, device, is_unusual):
            self._receive(self._buckets, kinds, grads)
            return
        notes = [[kinds.get(i, 0), kinds.get(i) == _DENSE, p.requires_grad] for i, p in enumerate(params)]
        notes = largest_on_any_rank(notes, device, None)
        kinds = {i: _DENSE if is_dense else int(kind) for i, (kind, is_dense, _) in enumerate(notes) if kind}
        self._receive(self._buckets + self._sent_buckets_for(kinds.keys() - self._planned), kinds, grads)
        wanted = {index for index in self._planned if notes[index][2]} | kinds.keys()
        if self._partition(wanted) != [bucket.indices for bucket in self._buckets]:
            self._plan(wanted)

    def _sent_buckets_for(self, indices: set[int]) -> list[Bucket]:
        buckets = self._buckets_for(indices)
        for bucket in buckets:
            bucket.send(self.options.before)
        return buckets

    def _receive(self, buckets: list[Bucket], kinds: dict[int, int], grads: dict[int, Tensor]) -> None:
        """`kinds` has the gradients that any rank has, and `grads` the dense ones that this one has."""
        new = self._retained_views(kinds) if self.options.retains else {}
        new |= {index: torch.empty_like(self._params[index]) for index in kinds.keys() - grads.keys() - new.keys()}
        destinations = grads | new
        for bucket in buckets:
            bucket.receive(destinations, self.options.after)
        for index, grad in new.items():
            self._params[index].grad = grad if kinds[index] == _DENSE else grad.to_sparse(kinds[index] - _DENSE)

    def _retained_views(self, kinds: dict[int, int]) -> dict[int, Tensor]:
        """Into new buffers, one for each dtype and device, so that the caller can keep those of earlier passes."""
        dense = [index for index in sorted(kinds) if kinds[index] == _DENSE]
        groups = grouped(dense, lambda index: self._kinds[index][:2])
        views: dict[int, Tensor] = {}
        self.retained = []
        for members in sorted(groups, key=lambda group: _rank_of_dtype(self._params[group[0]].dtype)):
            params = [self._params[index] for index in members]
            self.retained.append(params[0].new_empty(sum(p.numel() for p in params)))
            views.update(zip(members, flat_views(self.retained[-1], params)))
        return views


_KIND_OF = operator.attrgetter("device", "dtype", "shape")


def _rank_of_dtype(dtype: torch.dtype) -> int:
    return (*_BUFFER_ORDER, dtype).index(dtype)


def _on_gradient(reference: "weakref.ref[Averager]", index: int, parameter: Tensor) -> None:
    if torch.compiler.is_compiling():  # `never_compiled` by hand, since this runs for every parameter
        torch.compiler.disable(_on_gradient)(reference, index, parameter)
    elif (averager := reference()) is not None:
        with averager.lock:
            averager.arrive(index, parameter)
