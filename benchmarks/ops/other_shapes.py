"""Device time on shapes unlike those of speed.py: narrow, odd, huge, few rows. Exits with 1 if a peer is ahead.

python -m benchmarks.ops.other_shapes OUT.json [--only REGEX] [--with apex,torch,compile,liger]
"""

import argparse
import json
import re
import sys

from benchmarks.ops.side_by_side import IMPLEMENTATIONS, device_times

SHAPES = {
    "norm": [
        *(("layer", *shape) for shape in ((8, 65536), (64, 131072), (256, 5120), (2048, 1024), (2**21, 17))),
        *(("layer", *shape) for shape in ((2**20, 3), (200000, 8), (100000, 24), (30000, 49), (3000, 1001))),
        *(("rms", *shape) for shape in ((16, 8192), (128, 16384), (1024, 4096), (500000, 50), (16384, 128))),
    ],
    "cross_entropy": [(2**20, 10), (65536, 1000), (32768, 257), (16, 256000), (128, 50257), (64, 2**20)],
    "softmax": [
        ("causal", 256, 16, 64),
        ("causal", 8, 12, 777),
        ("causal", 1, 1, 8192),
        ("causal", 256, 8, 81),
        ("causal", 1024, 8, 32),
        ("masked", 512, 12, 49),
        ("masked", 64, 12, 197),
        ("masked", 1, 4, 4096),
    ],
    "rope": [(512, 32, 12, 64), (1, 256, 32, 128), (32768, 1, 8, 128), (2048, 4, 32, 80), (4097, 3, 5, 34)],
    "group_norm": [(1, 128, 512, 512), (2, 1280, 8, 8), (64, 64, 56, 56), (8, 960, 33, 33), (256, 2048, 7, 7)],
    "focal": [(50000, 80), (40000, 91), (1000000, 1), (2000, 1203)],
    "transducer": [(32, 300, 80, 29), (2, 100, 30, 5001)],
    "dense": [("mlp", 256, 13), ("mlp", 32768, 479), ("gelu", 512, 768), ("gelu", 8191, 520)],
    "optimizer": [
        *(
            (rule, model)
            for rule in ("adam", "sgd", "adagrad", "clip")
            for model in ("mobilenet_v2", "odd-sizes", "one-table", "lora")
        ),
        ("adam", "densenet201"),
    ],
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out")
    parser.add_argument("--only", default="")
    parser.add_argument("--with", dest="impls", default=IMPLEMENTATIONS)
    options = parser.parse_args()
    named = {" ".join(map(str, (name, *shape))): (name, *shape) for name, shapes in SHAPES.items() for shape in shapes}
    named = {name: case for name, case in named.items() if re.search(options.only, name)}
    impls, table = options.impls.split(","), {}
    results = device_times(list(named.values()), impls)
    print(f"{'device microseconds':34}", *(f"{impl:>9}" for impl in impls))
    for name, case in named.items():
        row = table[name] = {impl: results[case, impl][0] for impl in impls if (case, impl) in results}
        print(
            f"{name:34}", *(f"{row.get(impl, ''):>9}" for impl in impls), "behind" * (row["apex"] > min(row.values()))
        )
    with open(options.out, "w") as file:
        json.dump(table, file, indent=1)
    return any(row["apex"] > min(row.values()) for row in table.values())


if __name__ == "__main__":
    sys.exit(main())
