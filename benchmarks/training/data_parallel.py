"""Our DDP against PyTorch's on gloo, and the sharded optimizers' memory on each rank.

torchrun --nproc-per-node 4 -m benchmarks.training.data_parallel
"""

import copy
import gc
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB
from apex.parallel import DistributedDataParallel

MODELS = {
    "transformer, 6 layers of 512": lambda: (
        nn.Sequential(*(nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True) for _ in range(6))),
        torch.randn(4, 32, 512),
    ),
    "100 linear layers of 128": lambda: (
        nn.Sequential(*(nn.Linear(128, 128) for _ in range(100))),
        torch.randn(64, 128),
    ),
}


def step_times(model, x, rounds=20):
    """Median milliseconds of forward, backward and an SGD step. The two wrappers take turns."""
    wrappers = [wrap(copy.deepcopy(model)) for wrap in (DistributedDataParallel, nn.parallel.DistributedDataParallel)]
    optimizers = [torch.optim.SGD(wrapper.parameters(), lr=1e-4) for wrapper in wrappers]
    times = [[], []]
    for _ in range(3 + rounds):
        for wrapper, optimizer, found in zip(wrappers, optimizers, times):
            dist.barrier()
            began = time.perf_counter()
            optimizer.zero_grad()
            wrapper(x).square().mean().backward()
            optimizer.step()
            found.append((time.perf_counter() - began) * 1e3)
    return [statistics.median(found[3:]) for found in times]


def live_bytes():
    gc.collect()
    storages = [item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def share_of_state(kind, model, x):
    """The largest rank's bytes, over an equal share of 16 for each parameter: master, moments, reduced gradient."""
    before, optimizer = live_bytes(), kind(model.parameters())
    model(x).square().mean().backward()
    optimizer.step()
    model.zero_grad()
    held = torch.tensor(live_bytes() - before)
    dist.all_reduce(held, dist.ReduceOp.MAX)
    return held.item() * dist.get_world_size() / (16 * sum(p.numel() for p in model.parameters()))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, make in MODELS.items():
        ours, theirs = step_times(*make())
        adam, lamb = (share_of_state(kind, *make()) for kind in (DistributedFusedAdam, DistributedFusedLAMB))
        if dist.get_rank() == 0:
            print(
                f"{dist.get_world_size()} ranks, {name}: {ours:.1f} ms, PyTorch {theirs:.1f} ms, "
                f"ratio {ours / theirs:.2f}; state over 1/N: Adam {adam:.3f}, LAMB {lamb:.3f}",
                flush=True,
            )
    dist.destroy_process_group()
