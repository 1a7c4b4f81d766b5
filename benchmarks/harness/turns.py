"""Processes that import, compile and train side by side, and have the machine to themselves while they time.

A job is a generator function, and what it yields reaches the caller. At `yield TURN` it waits until every other job
has ended or is waiting too. It then runs alone to its end.
"""

import contextlib
import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

TURN, _END = "turn", "end"
PROCESS_GIB = 1  # of the card: a CUDA context, with the libraries' kernels


class Job(NamedTuple):
    function: Callable[..., Iterator[Any]]
    arguments: tuple[Any, ...]
    gib: float = 0  # of the card's memory, which it needs before its turn and has given back by then


def in_turns(jobs: Sequence[Job]) -> Iterator[Any]:
    """Turns come in the order of `jobs`. If a job fails, the others go on, and then this raises."""
    context, workers, failed = multiprocessing.get_context("spawn"), {}, []
    for job in jobs:
        ours, theirs = context.Pipe()
        workers[ours] = job, context.Process(target=_work, args=(job, theirs), daemon=True)
        workers[ours][1].start()
        theirs.close()  # so that a worker's death ends the wait for it

    def receive(pipe: Connection) -> Any:
        job, process = workers[pipe]
        try:
            message = pipe.recv()
        except (EOFError, ConnectionError):
            message = _END
            failed.append(f"{job.function.__name__}{job.arguments}"[:200])
        if message == _END:
            process.kill()  # quicker than its shutdown
            process.join()
        return message

    def release(pipe: Connection) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports it
            pipe.send("go")

    try:
        queued, running, waiting, room = list(workers), {}, set(), _card_gib() - PROCESS_GIB * len(jobs)
        while queued or running:
            for pipe in list(queued):
                if not running or sum(running.values()) + workers[pipe][0].gib <= max(room, 0):
                    queued.remove(pipe)
                    running[pipe] = workers[pipe][0].gib
                    release(pipe)
            for pipe in wait(list(running)):
                if (message := receive(pipe)) not in (TURN, _END):
                    yield message
                    continue
                del running[pipe]
                if message == TURN:
                    waiting.add(pipe)
        for pipe in filter(waiting.__contains__, workers):
            release(pipe)
            while (message := receive(pipe)) != _END:
                yield message
    finally:
        for _, process in workers.values():
            process.kill()
    if failed:
        raise RuntimeError(f"{len(failed)} of {len(jobs)} processes failed, as printed above: {'; '.join(failed)}")


def _card_gib() -> float:
    return torch.cuda.get_device_properties(0).total_memory / 2**30 if torch.cuda.is_available() else 0


def _work(job: Job, pipe: Connection) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers already fill the processors
    pipe.recv()
    for message in job.function(*job.arguments):
        if message == TURN and torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        pipe.send(message)
        if message == TURN:
            pipe.recv()
    pipe.send(_END)
