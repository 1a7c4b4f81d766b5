"""Device time under torch.compile, forward and backward: our kernels, and what the compiler makes of the twins.

    python -m benchmarks.ops.compiled [REGEX]

Each operation is timed alone, and in a block with the neighbours that the compiler could fuse it with.
"""

import os
import re
import sys

import torch
import torch.nn.functional as F

from apex.contrib.focal_loss.focal_loss import focal_loss
from apex.contrib.group_norm import GroupNorm
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.transformer.functional import fused_apply_rotary_pos_emb, fused_softmax
from benchmarks.harness.timing import BF16, both_ways, randn
from benchmarks.ops.side_by_side import device_times

BACKENDS = ("triton", "torch")


def weight(*shape):
    return (randn(*shape) * shape[1] ** -0.5).requires_grad_()


def norm(kind, rows, width):
    first, second = ({"layer": FusedLayerNorm, "rms": FusedRMSNorm}[kind](width).to("cuda", BF16) for _ in range(2))
    down, up, x = weight(256, width), weight(width, 256), randn(rows, width)

    def block(x):
        for layer in first, second:
            x = x + F.linear(F.linear(layer(x), down), up)
        return x

    return (first, x, *first.parameters()), (block, x, down, up, *first.parameters(), *second.parameters())


def group_norm(*shape):
    layer = GroupNorm(32, shape[1], act="silu").to("cuda", BF16)
    x, kernel = randn(*shape).contiguous(memory_format=torch.channels_last), weight(shape[1], shape[1], 1, 1)
    shift = randn(shape[0], shape[1], 1, 1)
    block = (lambda x: x + F.conv2d(layer(F.conv2d(x, kernel) + shift), kernel), x, kernel, *layer.parameters())
    return (layer, x, *layer.parameters()), block


def cross_entropy(rows, classes):
    labels, head = torch.randint(1, classes, (rows,), device="cuda"), weight(classes, 256)

    def loss(x):
        return SoftmaxCrossEntropyLoss.apply(x, labels, 0.1).mean()

    return (loss, randn(rows, classes)), (lambda x: loss(F.linear(x, head)), randn(rows, 256), head)


def softmax(kind, batch, length):
    mask = torch.rand(batch, 1, length, length, device="cuda") < 0.2
    fused = (
        fused_softmax.scaled_upper_triang_masked_softmax if kind == "causal" else fused_softmax.scaled_masked_softmax
    )

    def block(x):
        return F.dropout(fused(x @ x.mT, mask, 0.125), 0.1) @ x

    return (lambda x: fused(x, mask, 0.125), randn(batch, 16, length, length)), (block, randn(batch, 16, length, 64))


def rope(length, batch, heads, features):
    angles, qkv = randn(length, 1, 1, features, dtype=torch.float32), weight(3 * heads * features, 256)

    def block(x):
        q, k, v = F.linear(x, qkv).view(length, batch, 3, heads, features).unbind(2)
        turned = fused_apply_rotary_pos_emb(q, angles), fused_apply_rotary_pos_emb(k, angles), v
        return F.scaled_dot_product_attention(*[t.permute(1, 2, 0, 3) for t in turned], is_causal=True)

    alone = (lambda x: fused_apply_rotary_pos_emb(x, angles), randn(length, batch, heads, features))
    return alone, (block, randn(length, batch, 256), qkv)


def focal(anchors, classes):
    labels, head = torch.randint(-1, classes, (anchors,), device="cuda"), weight(classes, 256)
    positives = torch.tensor(1000.0, device="cuda")

    def loss(x):
        return focal_loss(x, labels, positives, classes, 0.25, 2.0)

    return (loss, randn(anchors, classes)), (lambda x: loss(F.linear(x, head)), randn(anchors, 256), head)


def build(backend, operation, place, *sizes):
    function, *tensors = globals()[operation](*sizes)[place == "block"]
    os.environ["APEX_BACKEND"] = backend
    # Reading `backend` makes the compiler tell the two apart.
    return both_ways(lambda x: function(x) if backend else None, *tensors, impl="compile"), 0


OPERATIONS = [
    *[
        ("norm", kind, *shape)
        for kind in ("layer", "rms")
        for shape in ((32768, 1024), (16384, 4096), (8192, 8192), (4096, 12288))
    ],
    ("group_norm", 32, 320, 64, 64),
    ("cross_entropy", 8192, 50257),
    ("cross_entropy", 8192, 50304),
    ("cross_entropy", 4096, 131072),
    ("cross_entropy", 65536, 1000),
    ("softmax", "causal", 4, 2048),
    ("softmax", "masked", 32, 512),
    ("rope", 1024, 16, 32, 128),
    ("focal", 480000, 264),
]

if __name__ == "__main__":
    chosen = [case for case in OPERATIONS if re.search(sys.argv[1] if sys.argv[1:] else "", " ".join(map(str, case)))]
    cases = [(build, name, place, *sizes) for name, *sizes in chosen for place in ("alone", "block")]
    times = device_times(cases, BACKENDS)
    for case in cases:
        print(*case[1:], *[f"{backend}={times.get((case, backend), [None])[0]}" for backend in BACKENDS])
