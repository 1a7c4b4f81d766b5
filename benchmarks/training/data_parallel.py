"""A training step under our DDP and our sharded Adam, beside PyTorch's DDP, ZeRO and FSDP2.

    torchrun --nproc-per-node 8 -m benchmarks.training.data_parallel

On NCCL if there are GPUs, with bfloat16 autocast, and otherwise on gloo. Weights and messages are float32 throughout.
"""

import argparse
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
    row = f"{way:<18}{statistics.median(run() for _ in range(3)):>10.1f}"
    row += f"{torch.cuda.max_memory_allocated() / 2**30:>10.2f}" if x.is_cuda else f"{'-':>10}"
    calls = traffic_of(step)
    return row + f"{len(calls):>8}{sum(call.size for call in calls) / 2**20:>10.1f}"


def report(device, **sizes):
    head = f"{'':<18}{'ms':>10}{'peak GiB':>10}{'calls':>8}{'MiB':>10}"
    lines = [f"{dist.get_world_size()} ranks on {dist.get_backend()}, {sizes}", head]
    for way in WAYS:
        lines.append(measure(way, device, **sizes))
        gc.collect()
    return "\n".join(lines)


if __name__ == "__main__":
    has_gpus = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {**SIZES[device.type], "steps": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = vars(parser.parse_args())
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo")
    text = report(device, **sizes)
    if dist.get_rank() == 0:
        print(text, flush=True)
    dist.destroy_process_group()
