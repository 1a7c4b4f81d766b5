"""Device time under torch.compile, forward and backward: our kernels, and what the compiler makes of the twins.

Each operation is timed alone, and in a block with the neighbours that the compiler could fuse it with.
"""

import os

import torch
import torch.nn.functional as F

from apex.contrib.fmha import FMHAFun
from apex.contrib.focal_loss.focal_loss import focal_loss
from apex.contrib.group_norm import GroupNorm
from apex.contrib.transducer import TransducerJoint
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.fused_dense import FusedDenseGeluDense
from apex.nn import MLP, AddLayerNorm, AddRMSNorm, GatedMLP
from apex.nn.functional import rms_norm, rotary_embedding
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.parallel import SyncBatchNorm
from apex.transformer.functional import fused_apply_rotary_pos_emb, fused_softmax
from benchmarks.harness.results import Results, record
from benchmarks.harness.timing import BF16, both_ways, randn
from benchmarks.ops.side_by_side import side_by_side

BACKENDS = {"apex": "triton", "compile": "torch"}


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


def add_norm(kind, rows, width):
    first, second = ({"layer": AddLayerNorm, "rms": AddRMSNorm}[kind](width).to("cuda", BF16) for _ in range(2))
    down, up, x, stream = weight(256, width), weight(width, 256), randn(rows, width), randn(rows, width)

    def block(x):
        total = stream
        for layer in first, second:
            normed, total = layer(x, total)
            x = F.linear(F.linear(normed, down), up)
        return x + total

    return (lambda x: first(x, stream)[0], x, *first.parameters()), (block, x, down, up, *first.parameters())


def gated_norm(rows, width):
    gain, both, down, gate = (
        randn(width).requires_grad_(),
        weight(2 * width, 256),
        weight(256, width),
        randn(rows, width),
    )

    def block(x):
        return F.linear(rms_norm(F.linear(x, both[:width]), width, gain, gate=F.linear(x, both[width:])), down)

    alone = (lambda x: rms_norm(x, width, gain, gate=gate), randn(rows, width), gain)
    return alone, (block, randn(rows, 256), both, down, gain)


def rotary(kind, batch, length, heads, features):
    cos, sin, weights = randn(length, features), randn(length, features), [weight(heads * features, 256) for _ in "qkv"]
    gains = {name: randn(features).requires_grad_() for name in ("q_weight", "k_weight") if kind == "norm"}

    def block(x):
        q, k, v = (F.linear(x, w).view(batch, length, heads, features).transpose(1, 2) for w in weights)
        return F.scaled_dot_product_attention(*rotary_embedding(q, k, cos, sin, **gains), v, is_causal=True)

    def alone(x):
        return rotary_embedding(x.transpose(1, 2), None, cos, sin, q_weight=gains.get("q_weight"))[0]

    return (alone, randn(batch, length, heads, features)), (block, randn(batch, length, 256), *weights, *gains.values())


def around(layer, x):
    """For a layer that has its own products."""
    layer.to("cuda", BF16)
    return (layer, x, *layer.parameters()), (lambda x: x + layer(F.rms_norm(x, x.shape[-1:])), x, *layer.parameters())


def mlp(kind, rows, width):
    return around(GatedMLP(width, 3 * width) if kind == "gated" else MLP(width, 4 * width), randn(rows, width))


def dense(rows, width):
    return around(FusedDenseGeluDense(width, 4 * width, width), randn(rows, width))


def batch_norm(*shape):
    layer, kernel = SyncBatchNorm(shape[1]).cuda(), weight(shape[1], shape[1], 1, 1)
    x = randn(*shape).contiguous(memory_format=torch.channels_last)
    block = (lambda x: F.conv2d((layer(F.conv2d(x, kernel)) + x).relu(), kernel), x, kernel, *layer.parameters())
    return (layer, x, *layer.parameters()), block


def packed_attention(batch, length):
    lengths = torch.linspace(length // 4, length, batch).int()
    offsets, total, qkv = F.pad(lengths.cumsum(0), (1, 0)).int().cuda(), int(lengths.sum()), weight(3072, 256)

    def attend(x):
        return FMHAFun.apply(x.view(total, 3, 16, 64), offsets, 0.0, length, True)

    return (attend, randn(total, 3072)), (lambda x: attend(F.linear(x, qkv)), randn(total, 256), qkv)


def joint(batch, frames, steps, width):
    layer, g, head = TransducerJoint(relu=True), randn(batch, steps, width).requires_grad_(), weight(256, width)
    lengths, f = [torch.full((batch,), n, device="cuda") for n in (frames, steps)], randn(batch, frames, width)
    return (lambda f: layer(f, g, *lengths), f, g), (lambda f: F.linear(layer(f, g, *lengths), head), f, g, head)


def build(impl, operation, place, *sizes):
    function, *tensors = globals()[operation](*sizes)[place == "block"]
    os.environ["APEX_BACKEND"] = backend = BACKENDS[impl]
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
    ("add_norm", "layer", 16384, 1024),
    ("add_norm", "rms", 8192, 2048),
    ("add_norm", "rms", 8192, 8192),
    ("gated_norm", 8192, 2048),
    ("rotary", "plain", 16, 512, 16, 128),
    ("rotary", "norm", 16, 512, 16, 128),
    ("mlp", "gated", 8192, 1024),
    ("mlp", "plain", 16384, 768),
    ("dense", 16384, 768),
    ("batch_norm", 64, 256, 56, 56),
    ("packed_attention", 64, 512),
    ("joint", 16, 200, 50, 512),
]


def main(results: Results) -> None:
    chosen = results.chosen({" ".join(map(str, case)): case for case in OPERATIONS})
    cases = {
        f"{place} {name}": (build, operation, place, *sizes)
        for name, (operation, *sizes) in chosen.items()
        for place in ("alone", "block")
    }
    for case, figures in side_by_side(cases, list(BACKENDS)):
        place, name = case.split(" ", 1)
        results.add(name, {place: figures})


if __name__ == "__main__":
    record(main)
