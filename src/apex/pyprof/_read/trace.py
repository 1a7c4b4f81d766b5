"""What is kept of a trace."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from apex.pyprof._read.files import BadInput
from apex.pyprof._read.spans import DEPTH_GRACE, MOST_CALL_DEPTH, MOST_MEAN_DEPTH, Op, Thread


class Kernel(NamedTuple):
    """Also a copy or a fill, which has no grid."""

    start: int
    end: int
    name: str
    device: int
    stream: int
    correlation: int | None
    external: int | None
    grid: tuple[int, ...]
    block: tuple[int, ...]


class Moment(NamedTuple):
    """A time on a thread of the host."""

    thread: Thread
    time: int


@dataclass
class Trace:
    """The host's spans, the device's activities, and what links the two."""

    threads: dict[Any, Thread] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)
    copies: list[Kernel] = field(default_factory=list)
    launches: dict[int | None, Moment] = field(default_factory=dict)  # by correlation
    by_external: dict[int | None, Op] = field(default_factory=dict)
    flows: dict[Any, dict[str, Moment]] = field(default_factory=dict)  # "s" at a forward operator, "f" at its node
    waits: list[Moment] = field(default_factory=list)
    windows: list[int] = field(default_factory=list)  # when the profiler was started
    cards: dict[int, str] = field(default_factory=dict)
    list_sizes: dict[int, int] = field(default_factory=dict)  # see `_capture.list_sizes`
    has_labels: bool = False

    def nest(self) -> None:
        """Gives each span its parent. Raises `BadInput`."""
        for thread in self.threads.values():
            thread.link_ops()
            thread.ranges.link(MOST_CALL_DEPTH)
            thread.frames.link(MOST_CALL_DEPTH)
        nests = [thread.ops for thread in self.threads.values()]
        if sum(nest.total_depth - MOST_MEAN_DEPTH * len(nest.spans) for nest in nests) > DEPTH_GRACE:
            raise BadInput(f"its operators are nested deeper than the limit of {MOST_MEAN_DEPTH} on average")

    def ops(self) -> list[Op]:
        return [op for thread in self.threads.values() for op in thread.ops.spans]
