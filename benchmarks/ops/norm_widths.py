"""Device time of the row norms, forward and backward, beside their peers at many widths. Exits with 1 if one is ahead.

python -m benchmarks.ops.norm_widths OUT.json [--widths 64,1001] [--with apex,torch,compile,liger]
"""

import argparse
import json
import sys

from benchmarks.ops import speed
from benchmarks.ops.side_by_side import IMPLEMENTATIONS, device_times

WIDTHS = "64,100,129,256,384,768,1001,1024,2560,4096,4097,5120,8192,12288,16384,20001,24576,32768,46336,65536"
ELEMENTS = 2**26


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out")
    parser.add_argument("--widths", default=WIDTHS)
    parser.add_argument("--with", dest="impls", default=IMPLEMENTATIONS)
    options = parser.parse_args()
    widths, impls = list(map(int, options.widths.split(","))), options.impls.split(",")
    cases = [("norm", kind, ELEMENTS // width, width) for kind in ("layer", "rms") for width in widths]
    results = device_times(cases, impls)
    bandwidth, table = speed.copy_bandwidth(), {}
    print(f"{'device time / floor':20}", *(f"{impl:>8}" for impl in impls))
    for case in cases:
        row = {impl: round(results[case, impl][0] * bandwidth / results[case, impl][1], 3) for impl in impls}
        table[f"{case[1]} {case[3]}"] = row
        print(f"{case[1]:6}{case[3]:<14}", *(f"{ratio:8.2f}" for ratio in row.values()))
    with open(options.out, "w") as file:
        json.dump(table, file, indent=1)
    return any(row.get("apex", 0) > min(row.values()) for row in table.values())


if __name__ == "__main__":
    sys.exit(main())
