"""Loop time beside PyTorch's own layers, from small sizes to middling ones, where the host is what a user waits for.

The operations are those of speed.py. Ours may take 1.05 of PyTorch's time.
"""

from benchmarks.harness.results import Figures, Results, over_best_peer, record
from benchmarks.harness.timing import alternately
from benchmarks.ops import speed
from benchmarks.ops.side_by_side import Steps, side_by_side

TARGET = 1.05
NORMS = [(16, 768), (512, 768), (2048, 1024), (4096, 1280), (8192, 1024), (8192, 2048), (16384, 2048), (16, 8192)]
# Usual, narrow, wide and odd rows.
NORMS += [(4095, 1024), (4096, 1024), (8191, 128), (8192, 128), (1023, 4096), (1024, 4096), (1396, 1001), (1397, 1001)]
SHAPES = {
    speed.norm: [(kind, *shape) for kind in ("layer", "rms") for shape in sorted(NORMS, key=lambda shape: shape[::-1])],
    speed.group_norm: [(2, 64, 16, 16), (2, 320, 32, 32), (4, 320, 64, 64), (16, 320, 64, 64)],
    speed.batch_norm: [(8, 64, 14, 14), (32, 128, 28, 28), (32, 256, 28, 28), (64, 256, 28, 28), (64, 256, 56, 56)],
    speed.cross_entropy: [(32, 10), (256, 1000), (4096, 1000), (128, 32000), (1024, 32000)],
    speed.softmax: [
        (kind, *shape) for kind in ("causal", "masked") for shape in ((1, 4, 64), (8, 12, 128), (8, 12, 512))
    ],
    speed.rope: [(16, 1, 8, 64), (512, 4, 12, 64), (2048, 4, 16, 128)],
    speed.focal: [(100, 80), (2000, 80), (20000, 80)],
    speed.dense: [(kind, rows, width) for kind, width in (("mlp", 480), ("gelu", 768)) for rows in (16, 512, 4096)],
    speed.optimizer: [
        (rule, model)
        for rule in ("adam", "sgd", "adagrad", "clip")
        for model in ("2-small", "20-small", "one-layer", "one-block")
    ],
}
CASES = speed.named((build, *shape) for build, shapes in SHAPES.items() for shape in shapes)


def loop_times(steps: Steps) -> Figures:
    return alternately(steps, turns=9, rounds=1, calls=30)


def main(results: Results) -> None:
    for name, figures in side_by_side(results.chosen(CASES), ["apex", "torch"], loop_times):
        share = over_best_peer(figures, "loop")
        results.add(name, figures | {"share": share})
        results.hold(name, "loop time over PyTorch's", share, TARGET)


if __name__ == "__main__":
    record(main, peers=["torchvision"])
