"""Helpers for the tests of cross entropy, the transducer and the scaled softmaxes."""

import torch
from hypothesis import strategies as st

from support import no_host_sync

LAYOUTS = st.sampled_from(["contiguous", "offset", "padded", "every other", "transposed"])


def laid_out(values, layout):
    """The same values in other strides, with NaN in the memory around them."""
    *leading, width = values.shape
    if layout == "contiguous":
        return values.clone()
    if layout == "transposed":
        return values.mT.contiguous().mT
    if layout == "offset":
        view = values.new_full((values.numel() + 9,), float("nan"))[1:-8].view(values.shape)
    elif layout == "padded":
        view = values.new_full((*leading, width // 8 * 8 + 8), float("nan"))[..., :width]
    else:
        view = values.new_full((*leading, 2 * width), float("nan"))[..., ::2]
    return view.copy_(values)


def with_gradient(function, x, upstream):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, upstream.to(y))[0]


def assert_replays_without_sync(function, x, upstream):
    """Forward and backward never wait for the GPU, and their CUDA graph follows new values in `x`."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with_gradient(function, x, upstream)
        with no_host_sync():
            with_gradient(function, x, upstream)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        captured = with_gradient(function, x, upstream)
    x.normal_()
    graph.replay()
    for got, want in zip(captured, with_gradient(function, x, upstream)):
        assert torch.equal(got, want)
