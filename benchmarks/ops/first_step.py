"""What each operation costs in compiling at its first use, and whether new batch sizes and lengths compile again."""

import itertools
import os
import random
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.harness.results import Results, record
from benchmarks.ops import speed

# Each takes a batch size and a sequence length.
OPERATIONS = {
    "adam": lambda *_: speed.optimizer("apex", "adam", "lora"),
    "lamb": lambda *_: speed.optimizer("apex", "lamb", "lora"),
    "layer norm": lambda batch, length: speed.norm("apex", "layer", batch * length, 1024),
    "rms norm": lambda batch, length: speed.norm("apex", "rms", batch * length, 4096),
    "group norm": lambda batch, length: speed.group_norm("apex", batch, 320, 8, length // 8),
    "batch norm": lambda batch, length: speed.batch_norm("apex", batch, 256, 8, length // 8),
    "cross entropy": lambda batch, length: speed.cross_entropy("apex", batch * length // 8, 50257),
    "causal softmax": lambda batch, length: speed.softmax("apex", "causal", batch, 4, length),
    "masked softmax": lambda batch, length: speed.softmax("apex", "masked", batch, 4, length),
    "rope": lambda batch, length: speed.rope("apex", length, batch, 16, 128),
    "focal loss": lambda batch, length: speed.focal("apex", batch * length, 80),
    "transducer loss": lambda batch, length: speed.transducer("apex", batch, length // 8, 10 + length // 50, 256),
    "mlp": lambda batch, length: speed.dense("apex", "mlp", batch * length, 480),
}


def seconds_of(build, *shape):
    began = time.perf_counter()
    build(*shape)[0]()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def compile_each(results: Results, cache: Path) -> None:
    def kernels() -> int:
        return len(list(cache.rglob("*.cubin")))

    os.environ.update(TRITON_CACHE_DIR=str(cache), APEX_BACKEND="triton")
    start = seconds_of(lambda: speed.optimizer("apex", "sgd", "lora"))
    results.add("starting CUDA and Triton, with a step of SGD", {"seconds": round(start, 2)})
    for name, build in results.chosen(OPERATIONS).items():
        counts, draw = [kernels()], random.Random(0).randint
        cost = seconds_of(build, 16, 512) - seconds_of(build, 16, 512)
        counts.append(kernels())
        for _ in range(2):
            for _ in range(100):
                seconds_of(build, draw(1, 32), draw(64, 1024))
            counts.append(kernels())
        first, added, again = (after - before for before, after in itertools.pairwise(counts))
        results.add(name, {"seconds": round(cost, 2), "kernels": first, "added": added, "added_again": again})


def main(results: Results) -> None:
    with tempfile.TemporaryDirectory() as folder:
        compile_each(results, Path(folder))


if __name__ == "__main__":
    record(main)
