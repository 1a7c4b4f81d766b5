"""Allocate first, then write: a series of writes of which either all happen or none."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from apex._ops.multi_tensor.engine import TensorLists
from apex._ops.multi_tensor.rule import Rule, Scalar
from apex._ops.multi_tensor.workspace import Workspace


class Plan:
    """Collects writes, each checked and given its memory. Nothing is written before `run`."""

    def __init__(self) -> None:
        self.workspace = Workspace()
        self._writes: list[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = []

    def apply(self, lists: TensorLists, rule: Rule, *scalars: Scalar, **options: Any) -> None:
        """`lists.apply`, later."""
        self.prepare(lists, rule, *scalars, **options)
        self.then(lists.apply, rule, *scalars, **options)

    def prepare(
        self, lists: TensorLists, rule: Rule, *scalars: Scalar, skip: Tensor | None = None, **options: Any
    ) -> None:
        """For a rule that a function given to `then` will apply."""
        lists.prepare(rule, self.workspace, scalars, skip)

    def then(self, write: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._writes.append((write, args, kwargs))

    def cancel(self) -> None:
        self._writes = []

    def run(self) -> None:
        self.workspace.free_small()
        for write, args, kwargs in self._writes:
            write(*args, **kwargs)


class _AtOnce(Plan):
    def prepare(self, lists: TensorLists, rule: Rule, *scalars: Scalar, **options: Any) -> None:
        """A single write has no others to keep in step with."""

    def then(self, write: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        write(*args, **kwargs)


AT_ONCE: Plan = _AtOnce()
