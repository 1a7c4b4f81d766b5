"""Run the named benchmarks, or all, each in a process of its own. Exits with 1 unless every one has passed."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness.catalog import FAILED, MISSED, MODULES, PASSED, RESULTS, ROOT

LAUNCHERS = {"data_parallel": ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]}


def run(name: str, folder: Path) -> str:
    """The outcome. A crash also exits with 1, so a missed target is taken from the file that this run wrote."""
    file = folder / f"{name}.json"
    earlier = file.exists() and file.stat().st_mtime_ns
    command = [sys.executable, *LAUNCHERS.get(name, ()), "-m", MODULES[name], "--out", folder]
    if subprocess.run(command, cwd=ROOT).returncode == 0:
        return PASSED
    is_new = file.exists() and file.stat().st_mtime_ns != earlier
    return MISSED if is_new and json.loads(file.read_text())["outcome"] == MISSED else FAILED


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODULES))
    parser.add_argument("--out", type=Path, default=RESULTS, metavar="FOLDER", help="default: benchmarks/results")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in MODULES]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from {', '.join(MODULES)}")
    rows = []
    for name in options.names or MODULES:
        print(f"== {name}", flush=True)
        began = time.perf_counter()
        outcome = run(name, options.out.resolve())
        rows.append((name, time.perf_counter() - began, outcome))
    print(f"\n{'benchmark':20}{'seconds':>8}", *("{:20}{:8.0f}  {}".format(*row) for row in rows), sep="\n")
    return any(outcome != PASSED for *_, outcome in rows)


if __name__ == "__main__":
    sys.exit(main())
