"""Device time on shapes unlike those of speed.py: narrow, odd, huge, few rows. No peer may be ahead."""

from benchmarks.harness.results import Results, over_best_peer, record
from benchmarks.ops import speed
from benchmarks.ops.side_by_side import side_by_side
from benchmarks.ops.speed import IMPLEMENTATIONS, PEERS, named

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
CASES = named((getattr(speed, name), *shape) for name, shapes in SHAPES.items() for shape in shapes)


def main(results: Results, impls: list[str]) -> None:
    for name, figures in side_by_side(results.chosen(CASES), impls):
        results.add(name, figures)
        results.hold(name, "device time over the fastest peer's", over_best_peer(figures, "gpu"), 1)


if __name__ == "__main__":
    record(main, peers=PEERS, impls=IMPLEMENTATIONS)
