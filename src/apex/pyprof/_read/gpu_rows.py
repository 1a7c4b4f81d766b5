"""A row for each kernel of a trace."""

import bisect
import collections
import re

from apex.pyprof._calls import Call
from apex.pyprof._kernel_names import float_type, shorten
from apex.pyprof._read.attribution import Attributor
from apex.pyprof._read.costing import Coster, formula_of, owner_of, share_out, with_lists
from apex.pyprof._read.launchers import Launchers
from apex.pyprof._read.spans import Op
from apex.pyprof._read.trace import Kernel, Moment, Trace
from apex.pyprof._rows import UNKNOWN_DIRECTION, Context, Operation, Row

_UNATTRIBUTED = Operation(Context(UNKNOWN_DIRECTION))
_OPAQUE_SIZE = re.compile(r"OpaqueType<(\d+)")


def gpu_rows(trace: Trace) -> list[Row]:
    def launched(kernel: Kernel) -> int:
        launch = trace.launches.get(kernel.correlation)
        return kernel.start if launch is None else launch.time

    kernels = sorted(trace.kernels, key=lambda kernel: (launched(kernel), kernel.start))
    launchers, attributor, coster, rows = Launchers(trace), Attributor(trace), Coster(), []
    groups: dict[Op | Row, tuple[Moment | None, list[Row]]] = {}
    for kernel in kernels:
        moment, op = launchers.of(kernel)
        name, tid, card = kernel.name, moment.thread.tid if moment else 0, trace.cards.get(kernel.device, "")
        place = (kernel.device, kernel.stream, tid, kernel.grid, kernel.block, card)
        rows.append(row := Row(_UNATTRIBUTED, name, shorten(name), kernel.end - kernel.start, *place))
        groups.setdefault(row if op is None else owner_of(op), (moment, []))[1].append(row)

    calls: dict[Operation, Op | None] = {}
    for owner, (moment, members) in groups.items():
        if isinstance(owner, Op):
            attribution = attributor.attribute(owner.thread, owner.start, owner)
            operation = coster.operation(owner, _completed_call(owner, members, trace), attribution, on_cpu=False)
            calls[operation] = attribution.call
        else:
            operation = Operation(attributor.attribute(*moment, None).context if moment else _UNATTRIBUTED.context)
        share_out(operation, members)

    counts: dict[Op, int] = collections.Counter()
    for row in rows:
        if (call := calls.get(row.operation)) is not None:
            row.sub, counts[call] = counts[call], counts[call] + 1
    _note_gaps(trace, dict(zip(map(id, kernels), rows)))
    times = list(map(launched, kernels))
    for thread, time in trace.waits:
        if thread.ops.at(time) is not None:  # a wait that the script asks for is not a surprise
            rows[max(0, bisect.bisect(times, time) - 1)].waits += 1
    return rows


def _completed_call(op: Op, rows: list[Row], trace: Trace) -> Call:
    """A trace has no dtype for a list of tensors, and no shapes for a long one. Its kernels tell more."""
    call, formula = op.call, formula_of(op)
    if formula is None or not call.args or type(call.args[0]) is not list:
        return call
    if size := _OPAQUE_SIZE.search(rows[0].name):
        if not call.args[0] or call.args[0][0].itemsize == int(size[1]):
            return call
        return with_lists(call, {"1": "uint8", "2": "float16", "4": "float32"}.get(size[1], "int64"), None)
    listed = [row for row in rows if "multi_tensor_apply_kernel" in row.name]
    if not listed or not (dtype := float_type(listed[0].name)):
        return call
    counts_steps = call.name == "aten::_foreach_add_" and call.args[1:2] == (1,)  # over scalars, not parameters
    return with_lists(call, dtype, None if counts_steps else trace.list_sizes.get(sum(row.grid[0] for row in listed)))


def _note_gaps(trace: Trace, row_of: dict[int, Row]) -> None:
    """Books each GPU's idle time and copies to the kernel that ran before them. Time between windows is neither."""
    windows = sorted(trace.windows)
    by_device = collections.defaultdict(list)
    for activity in (*trace.kernels, *trace.copies):
        by_device[activity.device].append(activity)
    for activities in by_device.values():
        activities.sort(key=lambda activity: activity.start)
        row = next((row_of[id(activity)] for activity in activities if id(activity) in row_of), None)
        if row is None:
            continue
        busy_until = activities[0].start
        for activity in activities:
            if bisect.bisect(windows, busy_until) == bisect.bisect(windows, activity.start):
                row.idle += max(0, activity.start - busy_until)
            busy_until = max(busy_until, activity.end)
            if id(activity) in row_of:
                row = row_of[id(activity)]
            else:
                row.copies += activity.end - activity.start
