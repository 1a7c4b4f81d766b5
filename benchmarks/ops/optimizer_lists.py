"""How an optimizer's step on a GPU grows with the number of tensors. Times are microseconds, as in speed.py."""

from apex.optimizers import FusedAdam, FusedLAMB
from benchmarks.harness.models import parameters_of
from benchmarks.harness.results import Results, record
from benchmarks.harness.timing import measure

COUNTS = {"few": 2000, "many": 20000}


def main(results: Results) -> None:
    for name, kind in results.chosen({"FusedAdam": FusedAdam, "FusedLAMB": FusedLAMB}).items():
        times = {key: measure(kind(parameters_of([(4096,)] * count, "cuda")).step) for key, count in COUNTS.items()}
        growth = {key: round(times["many"][key] / times["few"][key], 2) for key in ("loop", "gpu")}
        results.add(name, times | {"growth": growth})


if __name__ == "__main__":
    record(main)
