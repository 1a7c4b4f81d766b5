import torch

from apex.optimizers import FusedMuon

WIDE = ["symmetric._symmetric_product", "multi_tensor.passes._multi_tensor_apply"]


def run():
    params = [torch.ones(shape, dtype=torch.bfloat16) for shape in ((128, 256), (208, 144))]
    for p in params:
        p.grad = torch.ones_like(p)
    FusedMuon(params, store_param_remainders=True, ns_steps=4).step()
