"""Time one optimizer step on bert-large in each storage mode, beside PyTorch and whichever peers are installed.

python -m benchmarks.ops.bfloat16_steps [REGEX]
"""

import gc
import importlib
import re
import sys

import torch

from apex.optimizers import FusedAdam, FusedLAMB
from benchmarks.harness.models import parameter_shapes
from benchmarks.harness.timing import measure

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


def bandwidth():
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / measure(lambda: target.copy_(source))["gpu"]


def run(name, dtype, least, make, bytes_per_microsecond):
    gc.collect()
    before = torch.cuda.memory_allocated()
    params = [
        torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in parameter_shapes("bert-large")
    ]
    for p in params:
        p.grad = torch.randn_like(p) * 1e-3
    times, count = measure(step := make(params), rounds=5, calls=5), sum(p.numel() for p in params)
    floor = f", {times['gpu'] * bytes_per_microsecond / (least * count):.2f} of the floor" if least else ""
    held = (torch.cuda.memory_allocated() - before) / count
    print(f"{name}: loop {times['loop']:.0f} us, device {times['gpu']:.0f} us{floor}, {held:.1f} bytes", flush=True)
    return step


if __name__ == "__main__":
    rate = bandwidth()
    for name, case in CASES.items():
        if re.search(sys.argv[1] if sys.argv[1:] else "", name):
            try:
                run(name, *case, rate)
            except ImportError as error:
                print(f"{name}: not run ({error})")
