#!/usr/bin/env python3
"""Device time of the row norms, forward and backward, beside their peers at many widths. Exits with 1 if one is ahead.

    python norm_widths.py OUT.json [--widths 64,1001] [--with apex,torch,compile,liger]

Worker processes compile side by side, and then take turns on the GPU.
"""

import argparse
import importlib.util
import json
import logging
import multiprocessing
import os
import sys
from unittest import mock

import torch
import torch._dynamo

import speed

WIDTHS = "64,100,129,256,384,768,1001,1024,2560,4096,4097,5120,8192,12288,16384,20001,24576,32768,46336,65536"
ELEMENTS = 2**26


logging.disable(logging.WARNING)  # Liger lists every backend that it lacks


def prepare(impl, kind, width):
    """As `speed.norm`, but without resetting the compiler, which would discard the earlier cases."""
    with mock.patch.object(torch._dynamo, "reset"):
        call, size = speed.norm(impl, kind, ELEMENTS // width, width)
    call()
    return call, size


def work(cases, impls, ready, turn, results):
    torch._dynamo.config.recompile_limit = 2 * len(cases) + 8
    try:
        calls = {(case, impl): prepare(impl, *case) for case in cases for impl in impls}
        torch.cuda.synchronize()
    except BaseException:
        ready.abort()
        raise
    ready.wait()
    with turn:
        results.update(
            {key: (speed.measure(call, rounds=5, calls=1)["gpu"], size) for key, (call, size) in calls.items()}
        )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out")
    parser.add_argument("--widths", default=WIDTHS)
    peers = "torch,compile" + (",liger" if importlib.util.find_spec("liger_kernel") else "")
    parser.add_argument("--with", dest="impls", default=f"apex,{peers}")
    options = parser.parse_args()
    cases = [(kind, int(width)) for kind in ("layer", "rms") for width in options.widths.split(",")]
    impls, count = options.impls.split(","), min(len(cases), os.cpu_count(), 14)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers already fill the processors
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        shared = (context.Barrier(count), context.Lock(), manager.dict())
        workers = [context.Process(target=work, args=(cases[i::count], impls, *shared)) for i in range(count)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        results = dict(shared[2])
    bandwidth, table = speed.copy_bandwidth(), {}
    print(f"{'device time / floor':20}", *(f"{impl:>8}" for impl in impls))
    for case in cases:
        row = {impl: round(results[case, impl][0] * bandwidth / results[case, impl][1], 3) for impl in impls}
        table[f"{case[0]} {case[1]}"] = row
        print(f"{case[0]:6}{case[1]:<14}", *(f"{ratio:8.2f}" for ratio in row.values()))
    with open(options.out, "w") as file:
        json.dump(table, file, indent=1)
    return any(row.get("apex", 0) > min(row.values()) for row in table.values())


if __name__ == "__main__":
    sys.exit(main())
