"""A training step under our DDP and our sharded Adam, beside PyTorch's DDP, ZeRO and FSDP2.

    torchrun --nproc-per-node 8 -m benchmarks.training.data_parallel

On NCCL with bfloat16 autocast if each rank can have a GPU, and otherwise on gloo and the CPU. Weights and messages are
float32 throughout.
"""

import gc
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.optimizers import FusedAdam
from apex.parallel import DistributedDataParallel
from benchmarks.harness.results import Results, record
from benchmarks.training.traffic import traffic_of

SIZES = {"cuda": {"layers": 12, "width": 1024, "tokens": 8192}, "cpu": {"layers": 6, "width": 512, "tokens": 128}}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def fsdp(model):
    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model, adamw(model)


WAYS = {
    "our DDP": lambda model: (DistributedDataParallel(model), FusedAdam(model.parameters())),
    "PyTorch's DDP": lambda model: (nn.parallel.DistributedDataParallel(model), adamw(model)),
    "our sharded Adam": lambda model: (model, DistributedFusedAdam(model.parameters(), overlap_param_sync=True)),
    "PyTorch's ZeRO": lambda model: (
        nn.parallel.DistributedDataParallel(model),
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, fused=True),
    ),
    "FSDP2": fsdp,
}


def measure(way, device, layers, width, tokens, steps):
    torch.manual_seed(0)
    blocks = (nn.TransformerEncoderLayer(width, width // 16, 4 * width, 0.0, batch_first=True) for _ in range(layers))
    model, optimizer = WAYS[way](nn.Sequential(*blocks).to(device))
    x = torch.randn(max(tokens // 512, 1), min(tokens, 512), width, device=device)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, x.is_cuda):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()

    def run():
        dist.barrier()
        began = time.perf_counter()
        for _ in range(steps):
            step()
        next(model.parameters()).sum().item()
        return (time.perf_counter() - began) / steps * 1e3

    run()
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    figures = {"ms": round(statistics.median(run() for _ in range(3)), 1)}
    if x.is_cuda:
        figures["peak_GiB"] = round(torch.cuda.max_memory_allocated() / 2**30, 2)
    calls = traffic_of(step)
    return figures | {"calls": len(calls), "MiB": sum(call.size for call in calls) / 2**20}


def device_type() -> str:
    return "cuda" if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else "cpu"


def main(results: Results, **sizes: int) -> None:
    if has_gpus := device_type() == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    device = torch.device("cuda", torch.cuda.current_device()) if has_gpus else torch.device("cpu")
    for way in results.chosen(WAYS):
        results.add(way, measure(way, device, **sizes))
        gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    record(main, device_type(), **SIZES[device_type()], steps=10)
