"""Allocate first, then write: a series of writes of which either all happen or none."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor.engine import TensorLists
from apex._ops.multi_tensor.rule import Rule, Scalar
from apex._ops.multi_tensor.workspace import Workspace


class Plan(Workspace):
    """Collects writes, each checked and given its memory. Nothing is written before `run`."""

    def __init__(self) -> None:
        super().__init__()
        self._writes: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def apply(
        self,
        lists: TensorLists,
        rule: Rule,
        *scalars: Scalar,
        per_tensor: Sequence[Tensor] = (),
        skip: Tensor | None = None,
        flag: Tensor | None = None,
    ) -> None:
        """`lists.apply`, later."""
        lists.prepare(rule, self, scalars, per_tensor, skip, flag)
        self._writes.append((lists.apply_checked, (rule, scalars, per_tensor, skip, flag, False, False)))

    def prepare(self, lists: TensorLists, rule: Rule, *scalars: Scalar, skip: Tensor | None = None) -> None:
        """For a rule that a function given to `then` will apply."""
        lists.prepare(rule, self, scalars, (), skip, None)

    def then(self, write: Callable[..., Any], *args: Any) -> None:
        self._writes.append((write, args))

    def cancel(self) -> None:
        self._writes = []

    def run(self) -> None:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(Plan.run)(self)
        self.small.clear()
        for write, args in self._writes:
            write(*args)


class _AtOnce(Plan):
    """For a single write, which has no others to keep in step with."""

    def apply(self, lists: TensorLists, rule: Rule, *scalars: Scalar, **options: Any) -> None:
        lists.apply(rule, *scalars, **options)

    def prepare(self, lists: TensorLists, rule: Rule, *scalars: Scalar, skip: Tensor | None = None) -> None:
        """Each pass allocates as it goes."""

    def then(self, write: Callable[..., Any], *args: Any) -> None:
        write(*args)


AT_ONCE: Plan = _AtOnce()
