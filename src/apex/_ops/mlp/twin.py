"""The MLP in PyTorch operators. `forward` and `backward` are the twins of those in `apex._kernels.elementwise.mlp`."""

import torch
import torch.nn.functional as F
from torch import Tensor


def project(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    return F.linear(x, weight.t() if transposed else weight, bias)


def hidden_of(first: Tensor, second: Tensor | None, form: str, activation: str) -> Tensor:
    """The hidden activation, from the results of the one or two projections before it. Differentiable."""
    gate, up = _gate_and_up(first, second, form)
    return _activate(gate, activation) if up is None else _activate(gate, activation) * up


def forward(first: Tensor, second: Tensor | None, form: str, activation: str) -> Tensor:
    gate, up = _gate_and_up(first, second, form)
    return _activate(gate, activation) if up is None else _activate(gate, activation).mul_(up)


def backward(
    dh: Tensor,
    first: Tensor,
    second: Tensor | None,
    dy: Tensor | None,
    form: str,
    activation: str,
    recompute: bool,
    sums: bool,
    overwrite: bool,
) -> tuple[Tensor | None, ...]:
    """It overwrites only `dh`."""
    gate, up = _gate_and_up(first, second, form)
    dfirst, dsecond = dh, None
    if up is None:
        hidden = _activate(gate, activation) if recompute else None
        _take_back(dh, gate, activation)
    else:
        dgate = dh
        if second is None:
            dfirst = torch.empty_like(first)
            dgate, dup = _gate_and_up(dfirst, None, form)
        else:
            dup = dsecond = torch.empty_like(second)
        activated = _activate(gate, activation)
        torch.mul(dh, activated, out=dup)
        _take_back(torch.mul(dh, up, out=dgate), gate, activation)
        hidden = activated.mul_(up) if recompute else None
    totals = [grad.sum(0) if sums and grad is not None else None for grad in (dfirst, dsecond, dy)]
    return dfirst, dsecond, hidden, *totals


def _gate_and_up(first: Tensor, second: Tensor | None, form: str) -> tuple[Tensor, Tensor | None]:
    """What is activated, and what that is multiplied by."""
    if form in ("plain", "separate"):
        return first, second
    left, right = first.chunk(2, -1)
    return (left, right) if form == "gate_first" else (right, left)


def _activate(z: Tensor, activation: str) -> Tensor:
    if activation in ("silu", "relu"):
        return F.silu(z) if activation == "silu" else z.relu()
    return F.gelu(z, approximate=_approximation(activation)).to(z.dtype)  # amp's O1 widens it on the CPU


def _take_back(grad: Tensor, z: Tensor, activation: str) -> None:
    """Through the activation, in place."""
    if activation == "silu":
        torch.ops.aten.silu_backward.grad_input(grad, z, grad_input=grad)
    elif activation == "relu":
        torch.ops.aten.threshold_backward.grad_input(grad, z, 0, grad_input=grad)
    else:
        torch.ops.aten.gelu_backward.grad_input(grad, z, approximate=_approximation(activation), grad_input=grad)


def _approximation(activation: str) -> str:
    return "tanh" if activation == "gelu_tanh" else "none"
