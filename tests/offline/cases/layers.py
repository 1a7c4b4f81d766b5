import torch

from apex._kernels.elementwise.packed_rows import fill_surplus, pack_gradients, vet_offsets
from apex.fused_dense import FusedDenseGeluDense
from apex.mlp import MLP

WIDE = ["elementwise.activation_backward._activation_backward", "elementwise.packed_rows._pack_gradients"]


def run():
    for module, dtype in [
        (MLP([8, 1024, 40]), torch.float16),
        (MLP([8, 256], bias=False, activation="sigmoid"), torch.float32),
        (FusedDenseGeluDense(8, 512, 128), torch.bfloat16),
    ]:
        y = module.to(dtype)(torch.zeros(100, 8, dtype=dtype))
        y.backward(torch.zeros_like(y))
    out = torch.zeros(10, 3, 40, dtype=torch.float16)
    offsets, filler = vet_offsets(torch.tensor([0, 4, 9], dtype=torch.int32), 10, 5)
    fill_surplus(out, offsets, filler)
    pack_gradients((out, out, out), offsets)
