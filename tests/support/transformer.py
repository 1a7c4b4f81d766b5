"""What the tests of model parallelism share."""

import runpy

import torch

from apex.transformer import parallel_state
from apex.transformer.pipeline_parallel import utils
from apex.transformer.tensor_parallel import get_cuda_rng_tracker, memory
from support.ranks import on_ranks


def forget_model_parallelism():
    parallel_state.destroy_model_parallel()
    get_cuda_rng_tracker().reset()
    memory._buffers.clear()
    utils._GLOBAL_NUM_MICROBATCHES_CALCULATOR = utils._GLOBAL_TIMERS = None


def pretend(tensor=(1, 0), pipeline=(1, 0)):
    """Sets (size, rank) on both axes, with no process group."""
    parallel_state.set_tensor_model_parallel_world_size(tensor[0])
    parallel_state.set_tensor_model_parallel_rank(tensor[1])
    parallel_state.set_pipeline_model_parallel_world_size(pipeline[0])
    parallel_state.set_pipeline_model_parallel_rank(pipeline[1])


def check_on_ranks(size, *checks, device="cpu"):
    """Runs each function, or (function, *arguments), on `size` ranks. Ranks on a GPU are slow to start."""
    calls = [check if isinstance(check, tuple) else (check,) for check in checks]
    jobs = [(function.__code__.co_filename, function.__name__, arguments) for function, *arguments in calls]
    return on_ranks(size, _run_checks, jobs, device=device)


def _run_checks(rank, jobs):
    for file, name, arguments in jobs:
        torch.manual_seed(0)
        result = runpy.run_path(file)[name](rank, *arguments)
        forget_model_parallelism()
    return result
