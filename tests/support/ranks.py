"""Runs a function on several processes that form a group on loopback: on gloo or, in the NCCL tier, on GPUs."""

import contextlib
import datetime
import functools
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
NCCL_TIERS = ["nccl", "nccl-late"]  # in the second, all work is on a side stream and the last rank's GPU is behind
TIER = "APEX_TEST_RANKS"

# NCCL lets ranks share a GPU if it takes them for different hosts.
_SHARING = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_MAX_NCHANNELS": "2",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",  # or else PyTorch lingers for a minute after an error
    **{f"NCCL_{name}_DISABLE": "1" for name in ("IB", "P2P", "SHM")},
    **{f"NCCL_{name}_ENABLE": "0" for name in ("NVLS", "MNNVL", "RAS")},
    **{f"NCCL_{name}_PLUGIN": "none" for name in ("NET", "TUNER")},
}
_PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "triton", "apex", "pytest", "hypothesis"]
_CALLS = ("all_reduce", "broadcast", "batch_isend_irecv", "all_gather_into_tensor", "reduce_scatter_tensor")


def the_device():
    """This rank's GPU, unless it has none."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def is_on_nccl():
    return os.environ.get(TIER) in NCCL_TIERS


def sharing_a_gpu(rank):
    return {**_SHARING, "NCCL_HOSTID": f"rank{rank}"}


def hold_back(milliseconds=2):
    """Keeps the current stream busy, so that a missing wait shows."""
    if torch.cuda.is_available():
        torch.cuda._sleep(int(milliseconds * 2e6))


def on_ranks(size, function, *arguments, device="cpu", backend="gloo"):
    """The list of what `function(rank, *arguments)` returns on each of `size` new processes, with tensors on the CPU.

    `function` must be defined at the top level of its file, and work on `the_device()`. On gloo, GPUs are hidden
    unless `device` is one.
    """
    with started_ranks(size, function, *arguments, device=device, backend=backend) as (processes, folder):
        _wait_for(processes, folder)
        return [torch.load(folder / f"result{rank}", "cpu", weights_only=True) for rank in range(size)]


@contextlib.contextmanager
def started_ranks(size, function, *arguments, device="cpu", backend="gloo", timeout=PATIENCE):
    """The processes, and the folder in which each leaves its result, its error, and what it printed."""
    # A fork of a process that has imported PyTorch starts in milliseconds. That one must not have started CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    has_gpu = is_on_nccl() or torch.device(device).type == "cuda"
    backend = "nccl" if is_on_nccl() and backend == "gloo" else backend
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        variables = {name: os.environ.get(name, "") for name in ("APEX_BACKEND", TIER)}
        torch.save((function.__code__.co_filename, function.__name__, arguments, variables), folder / "job")
        options = (size, folder, backend, has_gpu, timeout)
        processes = [context.Process(target=_rank, args=(rank, *options)) for rank in range(size)]
        try:
            for process in processes:
                process.start()
            yield processes, folder
        finally:
            for process in processes:
                process.kill()


def said_by(rank, folder):
    return "".join(file.read_text(errors="replace") for file in folder.glob(f"* {rank}"))


def _wait_for(processes, folder):
    deadline, problem = time.monotonic() + PATIENCE, None
    while not problem and (running := [process.sentinel for process in processes if process.exitcode is None]):
        problem = None if wait(running, deadline - time.monotonic()) else "the ranks hang"
        problem = "a rank failed" if any(process.exitcode for process in processes) else problem
    said = [f"rank {rank}: {said_by(rank, folder)[-4000:]}" for rank in range(len(processes))]
    assert not (problem or any(process.exitcode for process in processes)), "\n".join([str(problem), *said])


def _rank(rank, size, folder, backend, has_gpu, timeout):
    try:
        os.dup2(os.open(folder / f"printed {rank}", os.O_WRONLY | os.O_CREAT), 2)
        file, name, arguments, variables = torch.load(folder / "job", weights_only=True)
        os.environ.update(variables)
        torch.set_num_threads(1)
        torch.manual_seed(0)
        if has_gpu:
            _take_gpu(rank, size)
        else:
            torch.cuda.is_available = lambda: False
        join(folder, rank, size, backend, timeout)
        torch.save(runpy.run_path(file)[name](rank, *arguments), folder / f"result{rank}")
        if dist.is_initialized():
            dist.barrier()
            if backend != "gloo":  # NCCL's peers may still be reading from this rank
                dist.destroy_process_group()
    except BaseException:
        (folder / f"error {rank}").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def _take_gpu(rank, size):
    if torch.cuda.device_count() >= size:
        torch.cuda.set_device(rank)
    else:
        os.environ.update(sharing_a_gpu(rank))
        torch.cuda.set_device(0)
    torch.backends.cudnn.allow_tf32 = False
    if os.environ[TIER] == "nccl-late":
        torch.cuda.set_stream(torch.cuda.Stream())
        for name in (*_CALLS, "all_gather_single", "reduce_scatter_single") if rank == size - 1 else ():
            if hasattr(dist, name):
                setattr(dist, name, _late(getattr(dist, name)))


def _late(call):
    @functools.wraps(call)
    def late(*args, **kwargs):
        if not torch.compiler.is_compiling():
            hold_back()
        return call(*args, **kwargs)

    return late


def join(folder, rank=0, size=1, backend="gloo", timeout=PATIENCE):
    """Makes this process a rank of the default group."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group(backend, None, datetime.timedelta(seconds=timeout), size, rank, store)
