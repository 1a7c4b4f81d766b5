"""What the analysis knows of each value in the graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from apex.contrib.sparsity._analysis.ledger import Axis


class Unprovable(Exception):
    """A rule does not cover this use of its operation, which therefore counts as unknown."""


@dataclass(eq=False)
class Flow:
    """A tensor, by its last axes. If it is `open`, more may come before them, and nothing moves along those."""

    axes: list[Axis]
    open: bool = False

    def split(self, count: int) -> tuple[list[Axis], list[Axis]]:
        """The leading axes and the last `count`, for an operation that fails unless there are so many."""
        if len(self.axes) < count:
            if not self.open:
                raise Unprovable
            self.axes = [Axis() for _ in range(count - len(self.axes))] + self.axes
        cut = len(self.axes) - count
        return self.axes[:cut], self.axes[cut:]

    def learn_rank(self, rank: int) -> list[Axis]:
        """For an operation that fails on any other rank."""
        if self.split(rank)[0]:
            raise Unprovable
        self.open = False
        return list(self.axes)

    def position(self, dim: Any) -> int:
        """The negative index into `axes` of the axis that an operation calls `dim`."""
        if type(dim) is not int or (dim >= 0 and (self.open or dim >= len(self.axes))):
            raise Unprovable
        if dim >= 0:
            return dim - len(self.axes)
        self.split(-dim)
        return dim

    def axis(self, dim: Any) -> Axis:
        index = self.position(dim)  # which may lengthen `axes`
        return self.axes[index]

    def like(self, axes: list[Axis]) -> "Flow":
        return Flow(axes, self.open)


@dataclass(eq=False)
class Fact:
    """No tensor, and the same under any permutation: a number or a dtype. Or the `dim`'th size, or shape, of `flow`."""

    flow: Flow | None = None
    dim: int | None = None


def unknown() -> Flow:
    """Any value that no permutation changes."""
    return Flow([], open=True)


def tensor(value: Any) -> Flow:
    """`value`, for a rule that holds only if it is a tensor."""
    if not isinstance(value, Flow):
        raise Unprovable
    return value


def flows_in(value: Any) -> Iterator[Flow]:
    if isinstance(value, Flow):
        yield value
    elif isinstance(value, slice):
        yield from flows_in((value.start, value.stop, value.step))
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from flows_in(item)


def axes_in(value: Any) -> list[Axis]:
    return [axis for flow in flows_in(value) for axis in flow.axes]


def only_settings(*values: Any) -> None:
    """For the arguments of which a rule takes no account."""
    if any(flows_in(values)):
        raise Unprovable
