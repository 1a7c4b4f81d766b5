"""How an optimizer step scales with the number of tensors on a GPU, and FusedAdam beside PyTorch's on the CPU."""

import statistics
import time

import torch

from apex.optimizers import FusedAdam, FusedLAMB
from benchmarks.harness.models import transformer_shapes
from benchmarks.harness.timing import measure


def parameters(shapes, device):
    made = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for p in made:
        p.grad = torch.randn_like(p)
    return made


def on_the_cpu(name, shapes):
    """The two take turns, so that a busy machine slows both alike."""
    steps = [FusedAdam(parameters(shapes, "cpu"), weight_decay=0.01).step]
    steps.append(torch.optim.AdamW(parameters(shapes, "cpu"), fused=True).step)
    times = [[], []]
    for _ in range(30):
        for step, record in zip(steps, times):
            began = time.perf_counter()
            step()
            record.append((time.perf_counter() - began) * 1e3)
    ours, theirs = map(statistics.median, times)
    print(f"CPU, {name}: FusedAdam {ours:.2f} ms, torch.optim.AdamW(fused=True) {theirs:.2f} ms, {ours / theirs:.2f}x")


if __name__ == "__main__":
    on_the_cpu("16 x 500,000", [(500_000,)] * 16)
    on_the_cpu("500 x 1,000", [(1000,)] * 500)
    on_the_cpu("a 4-layer transformer", transformer_shapes(4, 256, 8000))
    for kind in (FusedAdam, FusedLAMB) if torch.cuda.is_available() else ():
        few, many = (measure(kind(parameters([(4096,)] * count, "cuda")).step) for count in (2000, 20000))
        ratios = ", ".join(f"{key} {many[key] / few[key]:.1f}x" for key in ("loop", "gpu"))
        print(f"GPU, {kind.__name__}: 2,000 tensors {few['loop']:.0f} us, 20,000 {many['loop']:.0f} us; {ratios}")
