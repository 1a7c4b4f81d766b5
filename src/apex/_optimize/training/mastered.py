"""float32 masters and clipping for an optimizer that is not ours.

Its groups hold the masters only during its own methods. So whoever reads the groups finds the model's gradients.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from apex._mixed_precision.checkpoints import MASTERS, split_masters
from apex._mixed_precision.masters import Masters, widened
from apex._mixed_precision.wrapping import split_closure
from apex._ops.clipping import clip_by_norm
from apex._runtime.torch_private.classes import running_hooks_itself


class Mastered(torch.optim.Optimizer):
    """The first base of a class that is made for each kind of optimizer, with that kind's name."""

    keeps_masters = False
    clip_limit: float | None = None
    grad_norm: Tensor | None = None  # of the last step's gradients, before they were clipped
    _step_supports_amp_scaling = False
    _are_masters_in = False

    @functools.cached_property
    def _masters(self) -> Masters:
        return Masters()

    @running_hooks_itself
    def step(self, *args: Any, **kwargs: Any) -> Any:
        closure, with_closure = split_closure(args, kwargs)
        with self._on_masters():
            if closure is None:
                self._take_gradients()
            else:
                args, kwargs = with_closure(functools.partial(self._evaluate, closure))
            try:
                return super().step(*args, **kwargs)
            finally:
                self._masters.copy_to_model()
                for master in self._masters.masters:
                    master.grad = None

    def zero_grad(self, set_to_none: bool = True) -> None:
        with self._on_model():
            super().zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        with self._on_masters():
            saved = super().state_dict()
            for group, own in zip(saved["param_groups"], self.param_groups) if self.keeps_masters else ():
                models = self._masters.models_of(own["params"])
                group[MASTERS] = [None if p is None else master.detach() for master, p in zip(own["params"], models)]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved, values = split_masters(state_dict, self.param_groups)
        value_of = {p: value for own, its in zip(self.param_groups, values) for p, value in zip(own["params"], its)}
        with self._on_masters():
            super().load_state_dict(saved)
        self._masters.load([value_of[p] for p in self._masters.models])

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("keeps_masters", "clip_limit", "_masters")}
        return {**super().__getstate__(), **own}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return blank, type(self).__bases__[1:], self.__getstate__()

    def track(self, exact: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """The master of each bfloat16 parameter. One that has none gets its `exact` value, or else its own."""
        known = dict(zip(self._masters.models, self._masters.masters))
        listed = dict.fromkeys(p for group in self.param_groups for p in group["params"] if self.keeps_masters)
        wanting = [p for p in listed if p.dtype == torch.bfloat16 and (p.requires_grad or p in known or p in exact)]
        found = {p: known[p] if p in known else _master_for(p, exact[p] if p in exact else widened(p)) for p in wanting}
        self._masters.track(list(found), list(found.values()))
        return found

    def masters(self) -> dict[Tensor, Tensor]:
        """By parameter, with all writes to the model taken in."""
        found = self.track({})
        self._masters.move_to_models()
        self._masters.follow_model(closely=True)
        return found

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self._masters.copy_to_model()
        with self._on_model():
            loss = closure()
        self._take_gradients()
        return loss

    def _take_gradients(self) -> None:
        for p, master in zip(self._masters.models, self._masters.masters):
            master.grad = None if p.grad is None else p.grad.to(master.dtype)
        grads = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        if self.clip_limit is not None and grads:
            self.grad_norm = clip_by_norm(grads, self.clip_limit, 2.0, False)

    @contextlib.contextmanager
    def _on_masters(self) -> Iterator[None]:
        if not self._are_masters_in:
            self.track({})
            self._masters.move_to_models()
            self._masters.settle()
        with self._holding(masters=True):
            yield

    def _on_model(self) -> contextlib.AbstractContextManager[None]:
        return self._holding(masters=False)

    @contextlib.contextmanager
    def _holding(self, masters: bool) -> Iterator[None]:
        before = self._are_masters_in
        self._swap(masters)
        try:
            yield
        finally:
            self._swap(before)

    def _swap(self, to_masters: bool) -> None:
        if to_masters != self._are_masters_in:
            pairs = self._masters.models, self._masters.masters
            other = dict(zip(*pairs[:: 1 if to_masters else -1]))
            for group in self.param_groups:
                group["params"][:] = [other.get(p, p) for p in group["params"]]
            self.state.update({other[p]: self.state.pop(p) for p in list(self.state) if p in other})
            self._are_masters_in = to_masters


def _master_for(parameter: Tensor, value: Tensor) -> Tensor:
    master = nn.Parameter(value)
    if type(parameter) is nn.Parameter:
        vars(master).update(vars(parameter))  # some optimizers read marks on parameters
    return master


@functools.cache
def mastered(kind: type) -> Any:
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return types.new_class(kind.__name__, (Mastered, kind), {}, lambda body: body.update(names))


def blank(kind: type) -> Mastered:
    """Pickles name this function."""
    return object.__new__(mastered(kind))
