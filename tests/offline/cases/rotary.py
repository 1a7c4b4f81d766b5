import torch

from apex.nn.functional import rotary_embedding

WIDE = ["rotary.forward._rotary", "rotary.backward._rotary_norm_backward"]


def both_ways(heads, width, turned, dtype=torch.bfloat16, table_dtype=torch.bfloat16, weights=False, **options):
    q, k = [n and torch.empty(2, 6, n, width, dtype=dtype, requires_grad=True).transpose(1, 2) for n in heads]
    table = torch.empty(1, 6, turned, dtype=table_dtype)
    if weights:
        options["q_weight"] = options["k_weight"] = torch.empty(width, dtype=dtype, requires_grad=True)
    outputs = [y for y in rotary_embedding(q, k, table, table, **options) if y is not None]
    torch.autograd.backward(outputs, [torch.empty(y.shape, dtype=y.dtype) for y in outputs])


def run():
    both_ways((32, 8), 128, 128)
    both_ways((16, 8), 128, 128, weights=True)
    both_ways((3, None), 80, 32, torch.float32, norm=True)
    both_ways((7, 1), 96, 48, torch.float16, torch.float32, weights=True, interleaved=True, zero_centered=True)
    both_ways((4, 1), 1024, 1024, table_dtype=torch.float32, weights=True)  # shared memory limits the stages
