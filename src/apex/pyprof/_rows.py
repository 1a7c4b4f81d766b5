"""What a profile is, whichever file it came from: a row for each kernel, in launch order."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from apex.pyprof._costs.registry import UNKNOWN, Cost

UNKNOWN_DIRECTION = "na"
CPU = -1  # the device and stream of a row that is an operator of a CPU-only trace


class Context(NamedTuple):
    """Why a kernel was launched. Sequences run from the outermost to the innermost."""

    direction: str = "fprop"
    mods: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    markers: tuple[Any, ...] = ()  # `str` gives each one's text
    seq: tuple[int, ...] = ()
    alt_seq: tuple[int, ...] = ()
    layer: tuple[str, ...] = ()
    path: tuple[str, ...] = ()
    trace: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    optimizer: str = ""  # the class whose `step` is running
    origin: int = 0  # shared by a forward call and its backward; 0 if there is no call


@dataclass(slots=True, eq=False)
class Operation:
    """One run of the operator that a cost belongs to. `duration` is that of all its kernels."""

    context: Context
    operator: str = ""
    family: str = ""  # empty if it has no formula
    cost: Cost = UNKNOWN
    duration: int = 0

    @property
    def has_cost(self) -> bool:
        """Whatever runs does some work, so a cost of nothing is one that is not known."""
        return bool(self.cost.flops or self.cost.bytes)

    @property
    def mod(self) -> str:
        return self.context.mods[0] if self.context.mods else "na"

    @property
    def op(self) -> str:
        outermost = self.context.ops[0] if self.context.ops else "na"
        return "bias" if self.operator == "bias" and outermost == "linear" else outermost


@dataclass(slots=True, eq=False)
class Row:
    """Times are in nanoseconds. The last three describe the stretch from this kernel to the next."""

    operation: Operation
    name: str
    short_name: str
    duration: int
    device: int = CPU
    stream: int = CPU
    tid: int = 0
    grid: tuple[int, ...] = (0, 0, 0)
    block: tuple[int, ...] = (0, 0, 0)
    card: str = ""
    sub: int = 0
    bears_cost: bool = False  # true of one kernel of each operation, so that columns add up
    idle: int = 0
    copies: int = 0  # the GPU's time in memcpy and memset, which are not kernels
    waits: int = 0  # how often an operator made the host wait for the GPU

    @property
    def flops(self) -> int:
        return self.operation.cost.flops if self.bears_cost else 0

    @property
    def bytes(self) -> int:
        return self.operation.cost.bytes if self.bears_cost else 0
