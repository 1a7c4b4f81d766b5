"""Runs a function on several processes that form a gloo group on loopback."""

import datetime
import multiprocessing
import os
import runpy
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

PATIENCE = 300  # seconds, after which the ranks count as hung


def on_ranks(size, function, *arguments, device="cpu", backend="gloo"):
    """The list of what `function(rank, *arguments)` returns on each of `size` new processes.

    `function` must be defined at the top level of its file. With a GPU as `device`, the ranks share it.
    """
    # A fork of a process that has imported PyTorch starts in milliseconds, but cannot be trusted with CUDA.
    context = multiprocessing.get_context("forkserver" if torch.device(device).type == "cpu" else "spawn")
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp", "apex", "pytest"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = (function.__code__.co_filename, function.__name__, arguments, os.environ.get("APEX_BACKEND"))
        torch.save(job, folder / "job")
        processes = [context.Process(target=_rank, args=(rank, size, folder, backend)) for rank in range(size)]
        try:
            for process in processes:
                process.start()
            _wait_for(processes, folder)
        finally:
            for process in processes:
                process.kill()
        return [torch.load(folder / f"result{rank}", weights_only=True) for rank in range(size)]


def _wait_for(processes, folder):
    deadline = time.monotonic() + PATIENCE
    while running := [process.sentinel for process in processes if process.exitcode is None]:
        assert wait(running, deadline - time.monotonic()), "the ranks hang"
        if any(process.exitcode for process in processes):
            break
    errors = [f"{file.name}: {file.read_text()}" for file in sorted(folder.glob("rank *"), key=os.path.getmtime)]
    assert not any(process.exitcode for process in processes), "\n".join(errors) or "a rank died"


def _rank(rank, size, folder, group_backend):
    try:
        file, name, arguments, backend = torch.load(folder / "job", weights_only=True)
        os.environ.pop("APEX_BACKEND", None)
        os.environ.update({"APEX_BACKEND": backend} if backend else {})
        torch.set_num_threads(1)
        torch.manual_seed(0)
        join(folder, rank, size, group_backend)
        torch.save(runpy.run_path(file)[name](rank, *arguments), folder / f"result{rank}")
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        (folder / f"rank {rank}").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def join(folder, rank=0, size=1, backend="gloo"):
    """Makes this process a rank of the default group."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(folder / "store"), size)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
