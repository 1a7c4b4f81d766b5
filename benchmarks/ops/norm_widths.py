"""Device time of the row norms, forward and backward, beside their peers at many widths. None may be ahead."""

from benchmarks.harness.results import Results, over_best_peer, record
from benchmarks.harness.timing import copy_bandwidth
from benchmarks.ops import speed
from benchmarks.ops.side_by_side import over_floor, side_by_side
from benchmarks.ops.speed import IMPLEMENTATIONS

WIDTHS = (64, 100, 129, 256, 384, 768, 1001, 1024, 2560, 4096, 4097, 5120, 8192, 12288, 16384, 20001, 24576, 32768)
WIDTHS += (46336, 65536)
ELEMENTS = 2**26
CASES = {
    f"{kind} {width}": (speed.norm, kind, ELEMENTS // width, width) for kind in ("layer", "rms") for width in WIDTHS
}


def main(results: Results, impls: list[str]) -> None:
    bandwidth = copy_bandwidth(results)
    for name, figures in side_by_side(results.chosen(CASES), impls):
        results.add(name, over_floor(figures, bandwidth))
        results.hold(name, "device time over the fastest peer's", over_best_peer(figures, "gpu"), 1)


if __name__ == "__main__":
    record(main, peers=["liger-kernel"], impls=IMPLEMENTATIONS)
