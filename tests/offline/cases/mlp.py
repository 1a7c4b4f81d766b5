import torch

from apex.nn.mlp import MLP, GatedMLP, joined_gated_mlp

WIDE = ["elementwise.mlp._mlp_forward", "elementwise.mlp._mlp_backward"]


def run():
    for module, dtype in [
        (GatedMLP(8, 520), torch.bfloat16),
        (GatedMLP(24, 520, activation="gelu_tanh", bias=True, joined=True), torch.float16),
        (MLP(24, 520), torch.bfloat16),
        (MLP(8, 520, activation="relu", bias=False), torch.float32),
    ]:
        y = module.to(dtype)(torch.zeros(101, module.features, dtype=dtype))
        y.backward(torch.zeros_like(y))
    x = torch.zeros(101, 8, requires_grad=True)
    joined_gated_mlp(x, torch.zeros(1040, 8), torch.zeros(8, 520), gate_first=False).sum().backward()
