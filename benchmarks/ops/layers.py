"""Time the attention layers and the weight gradient beside PyTorch's own way, on a GPU.

Times are microseconds, as in speed.py; attention is timed forward and backward. Ours may not be slower in a loop.
"""

import itertools

import torch
import torch.nn.functional as F

from apex.contrib.fmha import FMHAFun
from apex.contrib.multihead_attn import EncdecMultiheadAttn, SelfMultiheadAttn
from benchmarks.harness.results import Results, record
from benchmarks.harness.timing import FP16, both_ways, measure, randn
from benchmarks.ops.speed import named
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp16, wgrad_gemm_accum_fp32

HEADS, HEAD_SIZE, DROPOUT = 16, 64, 0.1
WIDTH = HEADS * HEAD_SIZE


def attention(kind, masking, length, batch):
    query = randn(length, batch, WIDTH, dtype=FP16)
    memory = [] if kind == "self" else [randn(length, batch, WIDTH, dtype=FP16).requires_grad_()]
    lengths = torch.linspace(length // 2, length, batch, device=query.device)
    mask = torch.arange(length, device=query.device) >= lengths[:, None] if masking == "padded" else None

    def timed(module):
        def function(x):
            key = memory[0] if memory else x
            return module(x, key, key, key_padding_mask=mask, need_weights=False)[0]

        return both_ways(function, query, *memory, *module.to(query).parameters())

    ours = SelfMultiheadAttn if kind == "self" else EncdecMultiheadAttn
    return {
        "apex": timed(ours(WIDTH, HEADS, DROPOUT, bias=True)),
        "nn.MultiheadAttention": timed(torch.nn.MultiheadAttention(WIDTH, HEADS, DROPOUT)),
    }


def fmha(longest, batch):
    """Without dropout, which PyTorch's `varlen_attn` lacks."""
    lengths = torch.linspace(longest // 4, longest, batch).int().tolist()
    qkv = randn(sum(lengths), 3, HEADS, HEAD_SIZE, dtype=FP16)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=qkv.device)
    ways = {"apex": both_ways(lambda x: FMHAFun.apply(x, offsets, 0.0, longest, True), qkv)}
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:  # before PyTorch 2.10

        def jagged(x):
            bounds = {"min_seqlen": min(lengths), "max_seqlen": longest}
            q, k, v = (
                torch.nested.nested_tensor_from_jagged(t, offsets, **bounds).transpose(1, 2) for t in x.unbind(1)
            )
            return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).values()

        return ways | {"jagged SDPA": both_ways(jagged, qkv)}
    return ways | {
        "varlen_attn": both_ways(lambda x: varlen_attn(*x.unbind(1), offsets, offsets, longest, longest), qkv)
    }


def wgrad(into, tokens, inputs, outputs):
    x, dy = randn(tokens, inputs), randn(tokens, outputs)
    main_grad = randn(outputs, inputs, dtype=torch.float32 if into == "fp32" else x.dtype)
    ours = wgrad_gemm_accum_fp32 if into == "fp32" else wgrad_gemm_accum_fp16
    return {"apex": lambda: ours(x, dy, main_grad), "mm, then add_": lambda: main_grad.add_(dy.t() @ x)}


CASES = [
    (attention, "self", "padded", 512, 32),
    (attention, "self", "unmasked", 4096, 2),
    (attention, "encdec", "padded", 512, 32),
    (fmha, 512, 64),
    (fmha, 4096, 4),
    (wgrad, "fp32", 4096, 4096, 11008),
    (wgrad, "fp32", 16384, 1024, 4096),
    (wgrad, "bf16", 4096, 4096, 4096),
]


def main(results: Results) -> None:
    for name, (build, *arguments) in results.chosen(named(CASES)).items():
        (_, ours), (way, theirs) = ((way, measure(call)) for way, call in build(*arguments).items())
        results.add(name, {"apex": ours, "torch": theirs, "way": way})
        results.hold(name, "loop time over PyTorch's", ours["loop"] / theirs["loop"], 1)


if __name__ == "__main__":
    record(main)
