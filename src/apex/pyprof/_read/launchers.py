"""Finds the operator that launched a kernel."""

from apex.pyprof._calls import Call
from apex.pyprof._costs.movement import COLLECTIVE_RECORD, COLLECTIVES
from apex.pyprof._kernel_names import collective_of
from apex.pyprof._read.spans import Op, lineage
from apex.pyprof._read.trace import Kernel, Moment, Trace


class Launchers:
    """By the time of the launch, or else by the kernel's External id."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        # Some releases write the launch's number there, which equals an unrelated operator's now and then.
        checks = [
            self._by_id(kernel, launch) is not None
            for kernel in trace.kernels
            if kernel.external and (launch := trace.launches.get(kernel.correlation))
        ]
        self._trusts_ids = 2 * sum(checks) >= len(checks)

    def of(self, kernel: Kernel) -> tuple[Moment | None, Op | None]:
        """None for what the trace does not tell."""
        moment = self._trace.launches.get(kernel.correlation)
        op = moment.thread.ops.at(moment.time) if moment else None
        if op is None and self._trusts_ids and (op := self._by_id(kernel, moment)):
            moment = Moment(op.thread, moment.time if moment else op.start)
        if moment and (collective := collective_of(kernel.name)):
            op = _as_collective(collective, moment, op)
        return moment, op

    def _by_id(self, kernel: Kernel, launch: Moment | None) -> Op | None:
        op = self._trace.by_external.get(kernel.external)
        if op is None or launch is None:
            return op if op and op.start <= kernel.end else None
        # A launch may be filed under a thread without operators, but not under another operator's thread.
        is_near = launch.thread is op.thread or not launch.thread.ops.spans
        return op if is_near and op.start <= launch.time <= op.end else None


def _as_collective(collective: str, moment: Moment, op: Op | None) -> Op | None:
    """Outside c10d's operators, a collective's kernel is a call of its own, and bears no other operator's cost."""
    chain = lineage(op)
    if any(outer.name.startswith(COLLECTIVES) for outer in chain):
        return op
    records = (outer.call.args for outer in chain[-2:] if outer.name.startswith((COLLECTIVE_RECORD, "nccl:")))
    call = Call(f"{COLLECTIVES[1]}{collective}", next(filter(None, records), ()))
    return Op(moment.time, moment.time, call.name, op, call=call, thread=moment.thread)
