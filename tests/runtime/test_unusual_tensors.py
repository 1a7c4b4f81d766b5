"""Every operation of the doctor's list, on each kind of tensor whose memory is not its value."""

import importlib
import pkgutil

import pytest
import torch

from apex._doctor import checks
from apex._runtime import gate
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD
from support import assert_close

MODULES = [importlib.import_module(m.name) for m in pkgutil.iter_modules(checks.__path__, f"{checks.__name__}.")]
OPERATIONS = {
    name: (module, check)
    for module in MODULES
    for name, check in module.CHECKS.items()
    if "both_ways" in check.__code__.co_names
}


def escaped(tensor):
    found = []
    torch.func.grad(lambda x: found.append(x) or x.sum())(tensor)
    return found[0]


KINDS = {
    "negated": lambda tensor: torch._neg_view(-tensor),
    "zeros": lambda tensor: torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device),
    "escaped from a transform": escaped,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", OPERATIONS)
def test_as_each_input_and_as_the_gradient(name, kind, device, monkeypatch):
    def both_ways(ours, plain, *inputs):
        for position in range(len(inputs) + 1):
            results = []
            for is_unusual in (True, False):
                torch.manual_seed(1)
                leaves = [tensor.requires_grad_() for tensor in inputs]
                given = [*leaves, torch.randn_like(plain(*leaves))]
                unusual = KINDS[kind](given[position].detach())
                given[position] = unusual if is_unusual else torch.empty_like(given[position]).copy_(unusual).detach()
                out = ours(*given[:-1])
                wanted = [leaf for index, leaf in enumerate(leaves) if index != position]
                results.append([out, *(torch.autograd.grad(out, wanted, given[-1]) if wanted else ())])
            for got, want in zip(*results, strict=True):
                assert_close(got + 0, want)
        compared.append(name)
        return []

    compared, (module, check) = [], OPERATIONS[name]
    monkeypatch.setattr(module, "both_ways", both_ways)
    check(device)
    assert compared == [name]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD])
def test_as_an_optimizers_gradient(make, kind, device):
    params, grad = [torch.ones(5, device=device, requires_grad=True) for _ in range(2)], torch.randn(5, device=device)
    optimizers = [make([p], lr=0.1) for p in params]
    unusual = KINDS[kind](grad)
    for grads in (grad, grad), (unusual, torch.empty_like(grad).copy_(unusual).detach()):  # the first is remembered
        params[0].grad, params[1].grad = grads
        for optimizer in optimizers:
            optimizer.step()
    assert_close(*params)


def test_clipping_a_negated_gradient(device):
    p = torch.zeros(2, device=device, requires_grad=True)
    p.grad = KINDS["negated"](torch.tensor([3.0, -4.0], device=device))
    assert clip_grad_norm_(p, 1.0).item() == 5
    assert p.grad.tolist() == pytest.approx([0.6, -0.8])


def test_the_gate_lets_through_only_what_is_just_its_memory(kernel_device):
    x = torch.ones(2, 2, device=kernel_device)
    with torch.inference_mode():
        inferred = x.clone()
    assert all(map(gate.use_kernel, [x, x.T[1:], x.expand(2, 2, 2), torch.nn.Parameter(x), inferred, x.long()]))
    others = [x.to_sparse(), torch._to_functional_tensor(x), *(make(x) for make in KINDS.values())]
    assert not any(map(gate.use_kernel, others))
