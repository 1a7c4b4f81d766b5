"""Removes the events whose times cannot be true. A profiler writes 0 for a lost time, or lets it wrap around."""

import statistics
from collections.abc import Iterator
from typing import Any

from apex.pyprof._read.damage import LOST, Damage
from apex.pyprof._read.trace import Trace

_MINUTE = 60 * 10**9
_HOUR, _WEEK = 60 * _MINUTE, 7 * 24 * 60 * _MINUTE


def drop_lost_times(trace: Trace, damage: Damage) -> None:
    lists = list(_timed_lists(trace))
    starts = [event.start for events in lists for event in events] + [time for _, time in trace.launches.values()]
    starts = [start for start in starts if start > _MINUTE] if _is_absolute(starts) else starts
    middle = statistics.median_low(starts or [0])
    starts = [start for start in starts if abs(start - middle) < _WEEK] or [0]
    first, last = min(starts), max(starts) + _HOUR

    def is_sound(event: Any) -> bool:
        launch = trace.launches.get(getattr(event, "correlation", None))
        if first <= event.start <= event.end <= last and not (launch and event.start <= 0 < launch.time):
            return True
        times = f"starts at {event.start / 1000:.0f} and lasts {(event.end - event.start) / 1000:.0f} microseconds"
        damage.add(LOST, f"{event.name[:60]!r} {times}")
        return False

    for events in lists:
        events[:] = filter(is_sound, events)
    trace.by_external = {key: op for key, op in trace.by_external.items() if first <= op.start <= op.end <= last}
    for key, launch in list(trace.launches.items()):
        if not first <= launch.time <= last:
            damage.add(LOST, f"a launch is at {launch.time / 1000:.0f} microseconds")
            del trace.launches[key]


def _is_absolute(starts: list[int]) -> bool:
    """Some tools shift a trace to start at 0, and then 0 is a time like any other."""
    later = [start for start in starts if start > _MINUTE]
    return min(later, default=0) > _HOUR and len(later) >= sum(0 < start <= _MINUTE for start in starts)


def _timed_lists(trace: Trace) -> Iterator[list[Any]]:
    yield from (trace.kernels, trace.copies)
    for thread in trace.threads.values():
        yield from (thread.ops.spans, thread.ranges.spans, thread.frames.spans)
