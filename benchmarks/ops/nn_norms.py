"""The norms of `apex.nn`, forward and backward, beside their floor and their peers.

Times are microseconds. The floor is the least bytes over the card's copy bandwidth.
"""

import torch
import torch.nn.functional as F

from apex.nn.functional import add_layer_norm, add_rms_norm, rms_norm
from benchmarks.harness.results import Results, record
from benchmarks.harness.timing import randn
from benchmarks.ops.side_by_side import near_the_floor
from benchmarks.ops.speed import IMPLEMENTATIONS

TARGET, EPS = 1.10, 1e-5


def ligers(name, *arguments):
    from liger_kernel.transformers import functional

    return getattr(functional, f"liger_{name}")(*arguments)


def rms(rows, width):
    """Alone, as on each head of q and k."""
    return (
        lambda x, w: [rms_norm(x, width, w, EPS)],
        lambda x, w: [F.rms_norm(x, (width,), w, EPS)],
        lambda x, w: [ligers("rms_norm", x, w, EPS, 0.0, "llama", False)],
        (randn(rows, width), randn(width)),
        5,
    )


def stream_rms(rows, width):
    """The input also goes on, and gets a gradient from there."""
    return (
        lambda x, w: add_rms_norm(x, None, width, w, EPS),
        lambda x, w: (F.rms_norm(x, (width,), w, EPS), x),
        lambda x, w: (ligers("rms_norm", x, w, EPS, 0.0, "llama", False), x),
        (randn(rows, width), randn(width)),
        6,
    )


def add_rms(rows, width):
    return (
        lambda x, r, w: add_rms_norm(x, r, width, w, EPS),
        lambda x, r, w: (F.rms_norm(total := x + r, (width,), w, EPS), total),
        lambda x, r, w: ligers("fused_add_rms_norm", x, r, w, EPS, 0.0, "llama", False),
        (randn(rows, width), randn(rows, width), randn(width)),
        8,
    )


def add_layer(rows, width):
    return (
        lambda x, r, w, b: add_layer_norm(x, r, width, w, b),
        lambda x, r, w, b: (F.layer_norm(total := x + r, (width,), w, b), total),
        lambda x, r, w, b: (ligers("layer_norm", total := x + r, w, b, EPS), total),
        (randn(rows, width), randn(rows, width), randn(width), randn(width)),
        8,
    )


def add_layer_autocast(rows, width):
    """The stream and the parameters are in float32."""
    return (
        lambda x, r, w, b: add_layer_norm(x, r, width, w, b, output_dtype="input"),
        lambda x, r, w, b: (F.layer_norm(total := x + r, (width,), w, b).to(x.dtype), total),
        lambda x, r, w, b: (ligers("layer_norm", total := x + r, w, b, EPS).to(x.dtype), total),
        (randn(rows, width), randn(rows, width).float(), randn(width).float(), randn(width).float()),
        14,
    )


def bias_dropout_add_layer(rows, width):
    """As in BERT, where only the norm goes on."""
    return (
        lambda x, r, w, b, c: add_layer_norm(x, r, width, w, b, input_bias=c, dropout=0.1)[:1],
        lambda x, r, w, b, c: [F.layer_norm(r + F.dropout(x + c, 0.1), (width,), w, b)],
        lambda x, r, w, b, c: [ligers("layer_norm", r + F.dropout(x + c, 0.1), w, b, EPS)],
        (randn(rows, width), randn(rows, width), randn(width), randn(width), randn(width)),
        8,
    )


def gated(rows, width):
    """As in Qwen3-Next."""
    return (
        lambda x, z, w: [rms_norm(x, width, w, EPS, gate=z)],
        lambda x, z, w: [F.rms_norm(x, (width,), w, EPS) * F.silu(z)],
        lambda x, z, w: [ligers("swiglu", z, ligers("rms_norm", x, w, EPS, 0.0, "llama", False))],
        (randn(rows, width), randn(rows, width), randn(width)),
        8,
    )


def gated_first_in_groups(rows, width):
    """As in Mamba 2."""
    return (
        lambda x, z, w: [rms_norm(x, width, w, EPS, gate=z, gate_first=True, group_size=512)],
        lambda x, z, w: [F.rms_norm((x * F.silu(z)).view(rows, -1, 512), (512,), None, EPS).view(rows, width) * w],
        None,
        (randn(rows, width), randn(rows, width), randn(width)),
        8,
    )


NAMES = {
    rms: "RMS norm",
    stream_rms: "RMS norm whose input goes on",
    add_rms: "add + RMS norm",
    add_layer: "add + layer norm",
    add_layer_autocast: "add + layer norm with a float32 stream",
    bias_dropout_add_layer: "bias + dropout + add + layer norm",
    gated: "gated RMS norm",
    gated_first_in_groups: "RMS norm in groups, gated first",
}
# Each kind gives our function, PyTorch's, Liger's, their arguments, and the least 16-bit accesses for each element.
CASES = [
    (rms, 131072, 128),
    (stream_rms, 8192, 2048),
    (add_rms, 8192, 2048),
    (add_rms, 8192, 4096),
    (add_rms, 131072, 128),
    (add_layer, 16384, 768),
    (add_layer_autocast, 16384, 768),
    (bias_dropout_add_layer, 16384, 1024),
    (bias_dropout_add_layer, 16384, 768),
    (gated, 131072, 128),
    (gated_first_in_groups, 8192, 4096),
]


def build(impl, kind, rows, width):
    """The step, and its least bytes."""
    ours, plain, liger, tensors, accesses = kind(rows, width)
    function = {"apex": ours, "torch": plain, "compile": plain, "liger": liger}[impl]
    if function is None:
        return None
    if impl == "compile":
        function = torch.compile(function, dynamic=False)
    leaves = [tensor.requires_grad_() for tensor in tensors]
    grads = [torch.randn_like(output) for output in function(*leaves)]
    return lambda: torch.autograd.grad(function(*leaves), leaves, grads), 2 * accesses * rows * width


def main(results: Results, impls: list[str]) -> None:
    cases = {f"{NAMES[kind]} {rows} {width}": (build, kind, rows, width) for kind, rows, width in CASES}
    near_the_floor(results, cases, impls, TARGET)


if __name__ == "__main__":
    record(main, peers=["liger-kernel"], impls=IMPLEMENTATIONS)
