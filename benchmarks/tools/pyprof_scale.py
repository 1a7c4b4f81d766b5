"""Time `python -m apex.pyprof.prof` on traces of growing size, and take its peak memory.

The traces repeat a real one, by default the H100 trace of the tests. Each run reads the trace and writes the table of
all kernels, the advice and the report. The original's run is nearly all imports. `each_event` is the cost of each
event added since the case before. A million events may take a minute, and that cost may not double from the second
size to the last. The first size is left out, because it reuses memory that the imports freed.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness.results import Results, record

SAMPLE = Path(__file__).parents[2] / "tests" / "data" / "h100-trace-1.json.gz"
ID_STEP = 10**7


def write_repeated(trace, repeats, file):
    events = trace["traceEvents"]
    times = [event["ts"] + event.get("dur", 0) for event in events if event["ph"] == "X"]
    period = max(times) - min(event["ts"] for event in events) + 100
    with file.open("w") as stream:
        stream.write(json.dumps({key: value for key, value in trace.items() if key != "traceEvents"})[:-1])
        separator = ', "traceEvents": [\n'
        for turn in range(repeats):
            for event in events:
                moved = {**event, "ts": round(event["ts"] + turn * period, 3), "args": dict(event.get("args", ()))}
                for owner, key in ((moved, "id"), *((moved["args"], k) for k in ("correlation", "External id"))):
                    if owner.get(key):
                        owner[key] += turn * ID_STEP
                stream.write(separator + json.dumps(moved))
                separator = ",\n"
        stream.write("\n]}")


def measure(file):
    """Seconds, and peak MB."""
    options = [
        "--advise",
        "--html",
        file.with_suffix(".html"),
        "-c",
        "idx,layer,trace,op,kernel,params,sil,tc,roofline",
    ]
    command = [sys.executable, "-m", "apex.pyprof.prof", file, *options]
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return time.perf_counter() - began, usage.ru_maxrss / 1000


def main(results: Results, trace: Path, events: list[str]) -> None:
    with (gzip.open if trace.suffix == ".gz" else open)(trace, "rb") as stream:
        original = json.load(stream)
    count, costs, before = len(original["traceEvents"]), [], None
    sizes = sorted({1, *(-(-int(wanted) // count) for wanted in events)})
    with tempfile.TemporaryDirectory() as folder:
        write_repeated(original, 1, file := Path(folder, "trace.json"))
        measure(file)  # fills the caches of Python and Matplotlib
        for name, repeats in results.chosen({f"{repeats * count:,}": repeats for repeats in sizes}).items():
            write_repeated(original, repeats, file)
            seconds, peak = measure(file)
            figures = {"file_MB": file.stat().st_size / 1e6, "seconds": round(seconds, 2), "peak_MB": peak}
            if before:
                added = (repeats - before[0]) * count
                costs.append({"µs": 1e6 * (seconds - before[1]) / added, "bytes": 1e6 * (peak - before[2]) / added})
                figures["each_event"] = costs[-1]
            results.add(name, figures)
            results.hold(name, "the time in seconds", seconds, 60 * max(1, repeats * count / 1e6))
            before = repeats, seconds, peak
    for unit in costs[1] if len(costs) > 2 else ():
        results.hold(name, f"an event's cost in {unit}", costs[-1][unit], 2 * costs[1][unit])


if __name__ == "__main__":
    record(main, "cpu", trace=SAMPLE, events=["500000", "1000000", "2000000"])
