"""Device times of many cases of speed.py. Worker processes compile side by side, and then take turns on the GPU."""

import importlib.util
import logging
import multiprocessing
import os
from unittest import mock

import torch
import torch._dynamo

from benchmarks.ops import speed

IMPLEMENTATIONS = "apex,torch,compile" + (",liger" if importlib.util.find_spec("liger_kernel") else "")

logging.disable(logging.WARNING)  # Liger lists every backend that it lacks


def device_times(cases, impls):
    """{(case, implementation): (microseconds, the least bytes)}. A case is a builder, or its name, and arguments."""
    count = min(len(cases), os.cpu_count(), 14)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers already fill the processors
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        shared = (context.Barrier(count), context.Lock(), manager.dict())
        workers = [context.Process(target=_work, args=(cases[i::count], impls, *shared)) for i in range(count)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return dict(shared[2])


def _prepare(impl, builder, *arguments):
    try:
        with mock.patch.object(torch._dynamo, "reset"):  # which would discard the earlier cases
            made = (builder if callable(builder) else getattr(speed, builder))(impl, *arguments)
        if made:
            made[0]()
    except Exception as error:
        if impl == "apex":
            raise
        print(f"{impl} cannot run {builder} {arguments}: {str(error)[:100]}", flush=True)
        return None
    torch.cuda.empty_cache()
    return made


def _work(cases, impls, ready, turn, results):
    torch._dynamo.config.recompile_limit = 2 * len(cases) + 8
    try:
        calls = {(case, impl): made for case in cases for impl in impls if (made := _prepare(impl, *case))}
        torch.cuda.synchronize()
    except BaseException:
        ready.abort()
        raise
    ready.wait()
    with turn:
        results.update(
            {key: (speed.measure(call, rounds=5, calls=1)["gpu"], size) for key, (call, size) in calls.items()}
        )
        torch.cuda.empty_cache()
