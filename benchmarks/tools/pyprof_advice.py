"""Take each of pyprof's hints, and time the result on a GPU. Times are milliseconds a step, without the profiler.

`--only gpt` profiles examples/profile_gpt.py, makes the first change that the advice names, and asks again.
`--only hint` has a small program for each hint, which must be given before the change and not after it, and must gain.
"""

import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from apex import pyprof
from apex.contrib.clip_grad import clip_grad_norm_
from apex.contrib.group_norm import GroupNorm
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.fused_dense import FusedDenseGeluDense
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.optimizers import FusedAdam
from apex.pyprof._read import load
from apex.pyprof._show.advice import hints
from apex.pyprof._show.roofline import Roofline
from benchmarks.harness.results import Figures, Results, record

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from profile_gpt import as_graph, milliseconds_per_step, training_step

HALF = {"device": "cuda", "dtype": torch.bfloat16}
CHANGE_FOR = {
    "plain_float32_products": "amp",
    "unfused_steps": "FusedAdam",
    "layer_norms": "FusedLayerNorm",
    "clipping": "clip_grad",
    "gelu_blocks": "fused_dense",
    "gaps": "graph",
}


def timed(*steps):
    """In turns, so that a change of clock or of the host's load falls on all alike."""
    turns = [[milliseconds_per_step(step, "cuda", 6) for step in steps] for _ in range(5)]
    return [statistics.median(times) for times in zip(*turns)]


def advice(step):
    """The hints by name, and the kernels' time."""
    with tempfile.TemporaryDirectory() as folder:
        with pyprof.profile(trace := f"{folder}/trace.json", stacks=False, modules=False):
            step()
        rows = load(trace)
    return {hint.name: hint.stake / 1e6 for hint in hints(rows, Roofline(rows))}, sum(r.duration for r in rows) / 1e6


def before_and_after(times: Sequence[float], kernels: Sequence[float]) -> Figures:
    return {
        key: {"ms": round(ms, 3), "kernels_ms": round(total, 3)}
        for key, ms, total in zip(("before", "after"), times, kernels)
    }


def follow_on_gpt(results: Results) -> None:
    made, step = [], training_step([], "cuda")
    stakes, kernels = advice(step)
    # The graph comes last, because its kernels have no operators to give advice about.
    while names := sorted((name for name in stakes if CHANGE_FOR.get(name) not in (None, *made)), key="gaps".__eq__):
        made.append(CHANGE_FOR[names[0]])
        changed = training_step(list(made), "cuda")  # a step reads its list at every call
        times, (left, kernels_after) = timed(step, changed), advice(changed)
        figures = {"hint": names[0], "at_stake": round(stakes[names[0]], 3)}
        results.add(f"gpt {made[-1]}", figures | before_and_after(times, (kernels, kernels_after)))
        step, stakes, kernels = changed, left, kernels_after
    for change in made[:-1] if made[-1:] == ["graph"] else ():
        if change not in ("amp", "FusedAdam"):  # the graph needs the second
            without, final = timed(training_step([other for other in made if other != change], "cuda"), step)
            results.add(f"gpt {change}", {"in_the_graph": {"without": round(without, 3), "with": round(final, 3)}})


def both_ways(function, *shape, options=HALF, memory_format=torch.contiguous_format):
    x = torch.randn(shape, **options).contiguous(memory_format=memory_format).requires_grad_()
    inputs = [x, *(function.to(**options).parameters() if isinstance(function, nn.Module) else ())]
    gradient = torch.randn_like(function(x))
    return lambda: torch.autograd.grad(function(x), inputs, gradient)


def optimizer_step(kind, clip=None):
    weights = [nn.Parameter(torch.randn(256, 1024, device="cuda")) for _ in range(100)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = kind(weights)
    return lambda: (clip and clip(weights, 1.0), optimizer.step())


def rms_chain(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def attention_by_hand(x):
    future = torch.ones(x.shape[-2], x.shape[-2], dtype=torch.bool, device=x.device).triu(1)
    return ((x @ x.mT) * 0.125).masked_fill(future, -1e4).softmax(-1) @ x


def cross_entropy(is_fused):
    labels = torch.randint(8192, (8192,), device="cuda")
    fused, plain = SoftmaxCrossEntropyLoss.apply, F.cross_entropy
    return both_ways(lambda x: fused(x, labels, 0.0, -100).mean() if is_fused else plain(x, labels), 8192, 8192)


def float32_product(precision):
    step = both_ways(nn.Linear(2048, 2048), 4096, 2048, options={"device": "cuda"})

    def with_precision():
        torch.set_float32_matmul_precision(precision)
        step()
        torch.set_float32_matmul_precision("highest")

    return with_precision


def convolution(memory_format):
    layer = nn.Conv2d(128, 128, 3, padding=1, bias=False).to(memory_format=memory_format)
    return both_ways(layer, 64, 128, 56, 56, memory_format=memory_format)


def sums(reads_each):
    x = torch.randn(2**24, device="cuda")
    if reads_each:
        return lambda: [x.sum().item() for _ in range(20)]
    return lambda: torch.stack([x.sum() for _ in range(20)]).tolist()


def small_layers():
    return both_ways(nn.Sequential(*(nn.Linear(64, 64) for _ in range(10))), 64, 64)


def gelu_block():
    return nn.Sequential(nn.Linear(1024, 4096), nn.GELU("tanh"), nn.Linear(4096, 1024))


# hint: the program before, and after
CASES = {
    "unfused_steps": lambda new: optimizer_step(FusedAdam if new else torch.optim.AdamW),
    "clipping": lambda new: optimizer_step(FusedAdam, clip_grad_norm_ if new else nn.utils.clip_grad_norm_),
    "rms_norms": lambda new: both_ways(FusedRMSNorm(4096, elementwise_affine=False) if new else rms_chain, 32768, 4096),
    "layer_norms": lambda new: both_ways((FusedLayerNorm if new else nn.LayerNorm)(4096), 32768, 4096),
    "group_norms": lambda new: both_ways((GroupNorm if new else nn.GroupNorm)(32, 320), 64, 320, 64, 64),
    "attention_scores": lambda new: both_ways(
        (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)) if new else attention_by_hand,
        8,
        16,
        1024,
        64,
    ),
    "gelu_blocks": lambda new: both_ways(FusedDenseGeluDense(1024, 4096, 1024) if new else gelu_block(), 32768, 1024),
    "cross_entropies": cross_entropy,
    "plain_float32_products": lambda new: float32_product("high" if new else "highest"),
    "unaligned_products": lambda new: both_ways(nn.Linear(768, 50304 if new else 50257, bias=False), 4096, 768),
    "layout_conversions": lambda new: convolution(torch.channels_last if new else torch.contiguous_format),
    "waits": lambda new: sums(not new),
    "gaps": lambda new: as_graph(small_layers()) if new else small_layers(),
}


def take_each_hint(results: Results) -> None:
    for case, name in results.chosen({f"hint {name}": name for name in CASES}).items():
        steps = CASES[name](False), CASES[name](True)
        before, after = timed(*steps)
        (given, kernels_before), (left, kernels_after) = map(advice, steps)
        figures = before_and_after((before, after), (kernels_before, kernels_after))
        results.add(case, {"at_stake": round(given.get(name, 0), 3), **figures})
        results.require(case, name in given, "it is not given")
        results.require(case, name not in left, "it is still given after the change")
        results.require(case, after < before, "the change gains nothing")


def main(results: Results) -> None:
    if results.wants("gpt"):
        follow_on_gpt(results)
    take_each_hint(results)


if __name__ == "__main__":
    record(main)
