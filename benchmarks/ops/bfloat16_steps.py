"""Time one optimizer step on bert-large in each storage mode, beside PyTorch and whichever peers are installed."""

import gc
import importlib
from collections.abc import Callable
from typing import Any

import torch

from apex.optimizers import FusedAdam, FusedLAMB
from benchmarks.harness.models import parameter_shapes
from benchmarks.harness.results import Figures, Results, attempt, record
from benchmarks.harness.timing import copy_bandwidth, measure

BF16, FP32 = torch.bfloat16, torch.float32
RULE = {"lr": 1e-4, "weight_decay": 0.01}
CLIP, MOMENTS = {"clip_grad_norm": 1.0}, {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16}
BYTES, CODES = {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.uint8}, 4.25  # read and written
REMAINDERS, STOCHASTIC = {"store_param_remainders": True}, {"stochastic_rounding": True}


def ours(kind, **options):
    return lambda params: kind(params, **RULE, **options).step


def peer(module, name, clips=False, **options):
    def make(params):
        optimizer = getattr(importlib.import_module(module), name)(params, **RULE, **options)
        return (lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())) if clips else optimizer.step

    return make


# name: (dtype of weights and gradients, the least bytes moved for each parameter, what makes the step)
CASES = {
    "float32, clip": (FP32, 32, ours(FusedAdam, **CLIP)),
    "float32, bfloat16 moments": (FP32, 20, ours(FusedAdam, **MOMENTS)),
    "remainders": (BF16, 26, ours(FusedAdam, **REMAINDERS)),
    "remainders, bfloat16 moments": (BF16, 18, ours(FusedAdam, **REMAINDERS, **MOMENTS)),
    "remainders, bfloat16 moments, clip": (BF16, 20, ours(FusedAdam, **REMAINDERS, **MOMENTS, **CLIP)),
    "stochastic": (BF16, 22, ours(FusedAdam, **STOCHASTIC)),
    "stochastic, bfloat16 moments": (BF16, 14, ours(FusedAdam, **STOCHASTIC, **MOMENTS)),
    "stochastic, bfloat16 moments, clip": (BF16, 16, ours(FusedAdam, **STOCHASTIC, **MOMENTS, **CLIP)),
    "float32, 8-bit moments": (FP32, 12 + CODES, ours(FusedAdam, **BYTES)),
    "remainders, 8-bit moments": (BF16, 10 + CODES, ours(FusedAdam, **REMAINDERS, **BYTES)),
    "stochastic, 8-bit moments": (BF16, 6 + CODES, ours(FusedAdam, **STOCHASTIC, **BYTES)),
    "LAMB, remainders, 8-bit moments, clip": (BF16, 18 + 1.5 * CODES, ours(FusedLAMB, **REMAINDERS, **BYTES, **CLIP)),
    "LAMB, remainders, clip": (BF16, 40, ours(FusedLAMB, **REMAINDERS, **CLIP)),
    "LAMB, remainders, bfloat16 moments, clip": (BF16, 30, ours(FusedLAMB, **REMAINDERS, **MOMENTS, **CLIP)),
    "LAMB, stochastic, bfloat16 moments, clip": (BF16, 24, ours(FusedLAMB, **STOCHASTIC, **MOMENTS, **CLIP)),
    "PyTorch float32, clip": (FP32, None, peer("torch.optim", "AdamW", clips=True, fused=True)),
    "PyTorch bfloat16": (BF16, None, peer("torch.optim", "AdamW", fused=True)),
    "flashoptim": (BF16, None, peer("flashoptim", "FlashAdamW")),
    "torch-optimi, Kahan": (BF16, None, peer("optimi", "AdamW", kahan_sum=True)),
    "torchao, float32, 8-bit": (FP32, None, peer("torchao.optim", "AdamW8bit")),
    "torchao, stochastic, 8-bit": (BF16, None, peer("torchao.optim", "AdamW8bit", bf16_stochastic_round=True)),
    "torchao, stochastic": (BF16, None, peer("torchao.optim", "_AdamW", bf16_stochastic_round=True)),
}


def timed(dtype: torch.dtype, least: float | None, make: Callable[..., Any], bandwidth: float) -> Figures:
    gc.collect()
    before = torch.cuda.memory_allocated()
    params = [
        torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in parameter_shapes("bert-large")
    ]
    for p in params:
        p.grad = torch.randn_like(p) * 1e-3
    step, count = make(params), sum(p.numel() for p in params)
    figures = measure(step, rounds=5, calls=5)
    floor = {"over_floor": round(figures["gpu"] * bandwidth / (least * count), 3)} if least else {}
    return figures | floor | {"bytes_held": round((torch.cuda.memory_allocated() - before) / count, 2)}


def main(results: Results) -> None:
    bandwidth = copy_bandwidth(results)
    for name, (dtype, least, make) in results.chosen(CASES).items():
        if found := attempt(timed, dtype, least, make, bandwidth, is_peer=least is None):
            results.add(name, {"step": found})


if __name__ == "__main__":
    record(main, peers=["flashoptim", "torch-optimi", "torchao"])
