"""Every operation of the catalogue, on each kind of tensor whose memory is not its value."""

import pytest
import torch

from apex._doctor.examples import outputs_of, with_leaves
from apex._ops.catalogue import OPERATIONS
from apex._runtime import gate
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD
from support import assert_close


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
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
def test_as_each_input_and_as_each_gradient(operation, kind, device):
    arguments, leaves = with_leaves(operation, operation.example(torch.randn(5, 24, device=device)))
    grads = [torch.randn_like(output) for output in outputs_of(operation, arguments)]

    def both_ways(replaced, stand_in):
        given, upstream = ([stand_in if item is replaced else item for item in items] for items in (arguments, grads))
        torch.manual_seed(1)
        outputs, others = outputs_of(operation, tuple(given)), [leaf for leaf in leaves if leaf is not replaced]
        pairs = [pair for pair in zip(outputs, upstream) if pair[0].requires_grad]
        if not (pairs and others):
            return outputs
        flowing, upstream = zip(*pairs)
        return *outputs, *torch.autograd.grad(flowing, others, upstream, materialize_grads=True)

    for tensor in (*leaves, *grads):
        unusual = KINDS[kind](tensor.detach())
        usual = torch.empty_like(tensor).copy_(unusual).detach()
        for got, want in zip(both_ways(tensor, unusual), both_ways(tensor, usual), strict=True):
            assert_close(got + 0, want)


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
