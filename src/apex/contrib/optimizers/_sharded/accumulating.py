"""How DistributedFusedAdam takes gradients from backward, reduces them, and measures and scales them."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from apex._distributed.agreement import check_agreement, digest_of, largest_on_any_rank
from apex._distributed.buckets import EndOfBackward, Schedule, watch_gradient
from apex._distributed.collectives import all_reduce
from apex._distributed.streams import Streams
from apex._ops import scaling
from apex._ops.multi_tensor import TensorLists
from apex._runtime import gate
from apex._runtime.torch_private import is_in_backward
from apex.contrib.optimizers._sharded.grid import Grid
from apex.contrib.optimizers._sharded.optimizer import ShardedOptimizer
from apex.optimizers._base import Params
from apex.optimizers._options import Group

# Only the newest optimizer takes a parameter's gradients. An older one may be waiting for the garbage collector.
_UNHOOK: Any = WeakIdKeyDictionary()


class AccumulatingOptimizer(ShardedOptimizer):
    """Moves each gradient from `.grad` into its bucket's accumulator as it arrives. They add up until `zero_grad`."""

    average_grad_sync: bool
    capturable: bool
    contiguous_grad_buffer: bool
    overlap_grad_sync: bool
    greedy_grad_copy = True

    def __init__(self, params: Params, defaults: Group, grid: Grid) -> None:
        self._schedule, self._end, self._lock = Schedule(grid.everyone), EndOfBackward(), threading.RLock()
        self._streams, self._end_of_copies = Streams(), EndOfBackward()
        self._numbers: dict[Tensor, int] = {}
        self._planned = (0, 0)  # the numbers of buckets and parameters that the schedule knows
        self._has_reduced = False  # since `zero_grad`
        self._has_lent_views = False
        self._disowned = 0  # how many buckets a failed backward pass had sent when `zero_grad` came
        self._grad_norm: Tensor | None = None
        super().__init__(params, defaults, grid)
        self._grad_scale = torch.ones((), dtype=torch.float32, device=self.device)
        self._watch_new_parameters()

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if self._is_built:
            self._watch_new_parameters()

    @torch.no_grad()
    def zero_grad(self, set_to_none: bool = False) -> None:
        """Clear all gradients. With `contiguous_grad_buffer` and not `set_to_none`, `.grad` is then the accumulator."""
        self._receive()
        self._disowned = self._schedule.sent
        shows_views = self.contiguous_grad_buffer and not set_to_none
        if shows_views:
            self._init_trainable()
        for p in self._places:
            p.grad = None
        for bucket, gradients in zip(self._buckets, self._gradients):
            gradients.clear()
            for p, view in zip(bucket.params, gradients.views if shows_views else ()):
                if view.dtype == p.dtype and p.requires_grad:
                    p.grad = view
        self._has_reduced, self._grad_norm = False, None
        self._grad_scale = torch.ones((), dtype=torch.float32, device=self.device)

    @contextlib.contextmanager
    def no_sync(self, greedy_grad_copy: bool = False) -> Iterator[None]:
        """Backward passes in this block do not communicate. Gradients add up in `.grad`, unless greedy."""
        before = self.greedy_grad_copy, self.overlap_grad_sync
        self.greedy_grad_copy, self.overlap_grad_sync = greedy_grad_copy, False
        try:
            yield
        finally:
            self.greedy_grad_copy, self.overlap_grad_sync = before

    @gate.never_compiled
    def grad_sync(self) -> None:
        """Take in and reduce all gradients that are outstanding, on any rank."""
        self.param_sync()
        self._init_trainable()
        if not self._has_reduced:  # matches the round of those ranks that did have a backward pass
            self._reduce_all()
        self._take_gradients()
        has_unsent = any(gradients.has_unsent for gradients in self._gradients)
        if has_unsent if self.capturable else self._any_rank(has_unsent):
            self._reduce_all()

    def grad_buffer_view(self, param: Tensor) -> Tensor:
        """This rank's accumulator for `param`, at one address for good. What is added to it counts as gradient."""
        if not self.contiguous_grad_buffer:
            raise RuntimeError("grad_buffer_view needs an optimizer that was made with contiguous_grad_buffer=True.")
        self._has_lent_views = True
        number, slot = self._slot_of(param)
        return self._gradients[number].views[slot].detach()

    def grad_norm(
        self, parameters: Iterable[Tensor] | None = None, norm_type: float = 2.0, force: bool = False
    ) -> Tensor:
        """The 2-norm of the reduced gradients, as they are after unscaling and clipping.

        It is cached until gradients change. Until then, `parameters` counts only with `force`.
        """
        _check_norm_type(norm_type)
        params = None if parameters is None else self._own(parameters)
        self.grad_sync()
        if force or self._grad_norm is None:
            self._grad_norm = self._measured_norm(params)
        return self._grad_norm * self._grad_scale

    def clip_grad_norm(
        self, max_norm: float, parameters: Iterable[Tensor] | None = None, norm_type: float = 2.0
    ) -> Tensor:
        """Have the step multiply all gradients by min(1, max_norm / (norm + 1e-6)). Returns that `grad_norm`."""
        if not isinstance(max_norm, Tensor) and not max_norm >= 0:
            raise ValueError(f"max_norm is {max_norm}, but it must not be negative.")
        norm = self.grad_norm(parameters=parameters, norm_type=norm_type)
        self._grad_scale = self._grad_scale * (max_norm / (norm + 1e-6)).clamp(max=1.0).reshape(())
        return norm

    # NeMo's subclass calls or overrides these.

    def _make_post_backward_hook(self, param: Tensor, param_group_id: int, param_id: int) -> Callable[..., None]:
        reference = weakref.ref(self)

        @gate.never_compiled
        def hook(param: Tensor) -> None:
            if (self := reference()) is not None and self.greedy_grad_copy:
                with self._lock:
                    self._grad_copy(param)
                    if self.overlap_grad_sync:
                        self._try_start_bucket_grad_sync([param])

        return hook

    @torch.no_grad()
    def _grad_copy(self, param: Tensor) -> None:
        """Move `.grad` into the accumulator."""
        if (grad := param.grad) is not None:
            self._follow_stream()
            number, slot = self._slot_of(param)
            self._gradients[number].add(slot, grad)
            param.grad = None

    def _try_start_bucket_grad_sync(
        self, params: Iterable[Tensor] | None = None, ignore_last_bucket: bool = False
    ) -> None:
        """During backward: these have their gradients. Elsewhere ranks may not all call it, so nothing can start."""
        # No write through a lent view is heard of, and overlap needs the host to learn what the other ranks saw.
        if not is_in_backward() or self._has_lent_views or self.capturable:
            return
        if not self._end.is_awaited:
            self._end.call(self._finish_round)
            self._begin_round()
        for p in params or ():
            self._schedule.arrive(self._numbers[p], self._send)

    def _finish_bucket_grad_sync(self) -> None:
        self._receive()

    def _local_grad_norm(self, parameters: Iterable[Tensor] | None = None, norm_type: float = 2.0) -> Tensor:
        """This rank's share of the squared norm, before unscaling and clipping."""
        _check_norm_type(norm_type)
        params = self._places if parameters is None else self._own(parameters)
        self.grad_sync()
        slots = filter(None, map(self._slots.get, params))
        pieces = [self._gradients[number].pieces[slot] for number, slot in slots]
        return scaling.norms(TensorLists([pieces])).total[0].square().to(self.device)

    # Hooks, and rounds of reduction.

    def _follow_stream(self) -> None:
        """Gradients from different streams share buckets, so during backward each stream waits for the one before."""
        if is_in_backward():
            if not self._end_of_copies.is_awaited:
                self._streams.forget()  # those of a pass that failed
                self._end_of_copies.call(self._streams.forget)
            self._streams.follow(self.device)

    def _any_rank(self, says: bool) -> bool:
        """The same vote finds a parameter that has been frozen on some ranks only, before a step can part them."""
        digest = digest_of(trained := self._trained())
        says, most, minus_least = largest_on_any_rank([says, digest, -digest], self.device, self._grid.everyone)
        if most != -minus_least:
            check_agreement({"which parameters are trained": trained}, self._grid.everyone, self.device)
        return bool(says)

    def _set_up(self) -> dict[str, object]:
        names = ("average_grad_sync", "capturable", "contiguous_grad_buffer", "pipeline_size")
        return {name: int(getattr(self, name)) for name in names} | super()._set_up()

    def _measured_norm(self, params: list[Tensor] | None) -> Tensor:
        squared = self._local_grad_norm(parameters=params)
        all_reduce(squared, self._grid.shards)
        return squared.sqrt()

    def _watch_new_parameters(self) -> None:
        for p, place in self._places.items():
            if p not in self._numbers:
                self._numbers[p] = len(self._numbers)
                if p in _UNHOOK:
                    _UNHOOK[p]()
                _UNHOOK[p] = watch_gradient(self, p, self._make_post_backward_hook(p, *place))

    def _own(self, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
        params = [parameters] if isinstance(parameters, Tensor) else list(dict.fromkeys(parameters))
        for p in params:
            if p not in self._places:
                raise RuntimeError(f"a parameter of shape {tuple(p.shape)} does not belong to this optimizer.")
        return params

    def _slot_of(self, param: Tensor) -> tuple[int, int]:
        if param not in self._slots:
            self._init_param_state(param, *self._places[self._own(param)[0]])
        return self._slots[param]

    def _init_param_state(self, param: Tensor, param_group_id: int, param_id: int, **dtypes: Any) -> None:
        raise NotImplementedError

    def _take_gradients(self) -> None:
        for p in self._slots:
            if p.grad is not None:
                self._grad_copy(p)

    def _reduce_all(self) -> None:
        self._take_gradients()
        self._begin_round()
        self._finish_round()

    def _begin_round(self) -> None:
        self._init_trainable()
        if self._planned != (len(self._buckets), len(self._numbers)):
            self._planned = len(self._buckets), len(self._numbers)
            members = [[self._numbers[p] for p in bucket.params] for bucket in self._buckets]
            self._schedule.plan(members, len(self._numbers))
        self._schedule.begin(None if self._is_agreed else self._agree)

    def _finish_round(self) -> None:
        if self.capturable:
            self._agree()
            for number in range(len(self._buckets)):
                self._send(number)
        elif self._schedule.finish(self._send, self.device) and not self.contiguous_grad_buffer:
            self._refuse_disowned_gradients()
        self._receive()
        self._has_reduced, self._grad_norm, self._disowned = True, None, 0

    def _refuse_disowned_gradients(self) -> None:
        """What has been summed cannot be taken apart again, unless every rank still has its accumulators."""
        most, minus_least = largest_on_any_rank([self._disowned, -self._disowned], self.device, self._grid.everyone)
        if most != -minus_least:
            self.zero_grad()
            raise RuntimeError(
                "a backward pass failed on some ranks after part of its gradients had been added to the other ranks', "
                "and zero_grad cannot take those back. All ranks have now dropped this step's gradients, and can start "
                "it again. With contiguous_grad_buffer=True or overlap_grad_sync=False, one rank can retry by itself."
            )


def _check_norm_type(norm_type: float) -> None:
    if float(norm_type) != 2:
        raise ValueError(f"norm_type is {norm_type}, but only the 2-norm is supported.")
