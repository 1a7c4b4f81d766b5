"""Helpers for the tests of layers: a comparison with a float64 formula, gradients included, and odd layouts."""

import torch
from hypothesis import strategies as st

from support import FLOATS, assert_close

DTYPES = [*FLOATS, torch.float64]
layouts = st.sampled_from(["contiguous", "transposed", "sliced", "offset"])


def laid_out(tensor, layout):
    """The same values at other strides or at an unaligned address."""
    if layout == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "sliced":
        return torch.stack([tensor, tensor], -1)[..., 1]
    if layout == "offset":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    return tensor


def small_integers(*shape):
    """Sums of their products are exact in every dtype, so a ReLU opens exactly where the formula's does."""
    return torch.randint(-1, 2, shape).float()


def assert_matches(function, formula, tensors, roundings=1, layout="contiguous", dtype=None):
    """`function(*tensors)` and its gradients are those of `formula` in float64 on the CPU. Returns the output.

    Nothing given to either pass is changed. `dtype` is the precision of the computation, if not the output's.
    """
    leaves = [laid_out(tensor.detach(), layout).requires_grad_() for tensor in tensors]
    exact = [tensor.detach().double().cpu().requires_grad_() for tensor in tensors]
    got, want = function(*leaves), formula(*exact)
    dtype = dtype or got.dtype
    assert_close(got, want, roundings, dtype)
    upstream = torch.randn(got.shape).to(got.dtype)
    given = laid_out(upstream.to(got.device, copy=True), layout)
    gradients = torch.autograd.grad(got, leaves, given)
    for leaf, gradient, wanted in zip(leaves, gradients, torch.autograd.grad(want, exact, upstream.double())):
        assert gradient.dtype == leaf.dtype
        assert_close(gradient, wanted, roundings, dtype)
    assert torch.equal(given.cpu(), upstream)
    assert all(torch.equal(leaf.double().cpu(), before) for leaf, before in zip(leaves, exact))
    return got


def with_parameters(module, call=lambda run, x: run(x)):
    """`call(module, *inputs)` as a function of the inputs and then the parameters, and those parameters."""
    names = [name for name, _ in module.named_parameters()]

    def function(*tensors):
        parameters = dict(zip(names, tensors[-len(names) :]))
        return call(lambda *a, **k: torch.func.functional_call(module, parameters, a, k), *tensors[: -len(names)])

    return function, list(module.parameters())


def attention(q, k, v, shift=0.0):
    """One head: tensors of (length, d), and what is added to the scaled scores."""
    return (q @ k.T / q.shape[1] ** 0.5 + shift).softmax(1) @ v


def replayed(step, change):
    """Capture `step()` in a CUDA graph, call `change()`, replay, and return the graph's results."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    with torch.no_grad():
        change()
    graph.replay()
    torch.cuda.synchronize()
    return results
