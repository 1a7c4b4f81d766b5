"""Time `python -m apex.pyprof.prof` on traces of growing size, and take its peak memory.

    python -m benchmarks.tools.pyprof_scale [--trace FILE] [--events N ...]

The traces repeat a real one, by default the H100 trace of the tests. Each run reads the trace and writes the table of
all kernels, the advice and the report. The original's run is nearly all imports. The last two columns are the cost of
each event added since the row before. The exit status is 1 if a million events take over a minute, or if that cost
doubles from the second size to the last. The first size is left out, because it reuses memory that the imports freed.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, default=SAMPLE)
    parser.add_argument("--events", type=int, nargs="+", default=[500_000, 1_000_000, 2_000_000])
    options = parser.parse_args()
    with (gzip.open if options.trace.suffix == ".gz" else open)(options.trace, "rb") as stream:
        trace = json.load(stream)
    count, costs, is_slow = len(trace["traceEvents"]), [], False
    print("   events  file MB  seconds  peak MB  µs/event  bytes/event")
    with tempfile.TemporaryDirectory() as folder:
        file, before = Path(folder, "trace.json"), None
        write_repeated(trace, 1, file)
        measure(file)  # fills the caches of Python and Matplotlib
        for repeats in (1, *(-(-events // count) for events in sorted(options.events))):
            write_repeated(trace, repeats, file)
            seconds, peak = measure(file)
            line = f"{repeats * count:9,} {file.stat().st_size / 1e6:8.0f} {seconds:8.1f} {peak:8.0f}"
            if before and repeats > before[0]:
                added = (repeats - before[0]) * count
                costs.append([1e6 * (now - then) / added for now, then in zip((seconds, peak), before[1:])])
                line += f" {costs[-1][0]:9.1f} {costs[-1][1]:12.0f}"
            before = repeats, seconds, peak
            is_slow |= seconds > 60 * max(1, repeats * count / 1e6)
            print(line, flush=True)
    sys.exit(is_slow or (len(costs) > 2 and any(last > 2 * second for second, last in zip(costs[1], costs[-1]))))


if __name__ == "__main__":
    main()
