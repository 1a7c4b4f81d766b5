import itertools

import pytest
import torch

import mlp_cuda
from support.layers import DTYPES, assert_matches, small_integers


class ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, bias, activation, *inputs):
        y, joined = mlp_cuda.forward(bias, activation, inputs)
        ctx.codes = bias, activation
        ctx.save_for_backward(y, joined, *inputs)
        return y

    @staticmethod
    def backward(ctx, dy):
        return None, None, *mlp_cuda.backward(*ctx.codes, dy, ctx.saved_tensors[:2], ctx.saved_tensors[2:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("sizes", "bias", "activation", "layout"),
    [
        ([8, 16], True, 0, "contiguous"),
        ([5, 3, 7, 4], 1, 1, "transposed"),
        ([4, 3, 8], 0, 2, "offset"),
        ([4, 5, 3], 0, 0, "sliced"),
    ],
)
def test_both_passes(device, dtype, sizes, bias, activation, layout):
    layers = len(sizes) - 1
    tensors = [small_integers(7, sizes[0]), *[small_integers(b, a) for a, b in itertools.pairwise(sizes)]]
    tensors += [small_integers(size) for size in sizes[1:] if bias]

    def formula(h, *parameters):
        for i in range(layers):
            h = h @ parameters[i].T + (parameters[layers + i] if bias else 0)
            h = [h, h.relu(), h.sigmoid()][activation]
        return h

    tensors = [tensor.to(device, dtype) for tensor in tensors]
    y = assert_matches(lambda *t: ByHand.apply(bias, activation, *t), formula, tensors, 3 * layers, layout)
    y.add_(1)  # which autograd refuses for a view


def test_backward_runs_our_kernel_and_gives_dx_unasked(kernel_device, launches):
    inputs = [torch.ones(shape, device=kernel_device) for shape in ((4, 8), (8, 8), (8,))]
    outputs = mlp_cuda.forward(True, 1, inputs)
    gradients = mlp_cuda.backward(True, 1, torch.ones_like(outputs[0]), outputs, inputs)
    assert [gradient.unique().item() for gradient in gradients] == [8, 4, 4] and launches


def test_bad_input():
    inputs = [torch.ones(4, 8), torch.ones(3, 8), torch.ones(2, 3)]
    y, joined = mlp_cuda.forward(0, 1, inputs)
    with pytest.raises(TypeError, match="activation is 3"):
        mlp_cuda.forward(0, 3, inputs)
    with pytest.raises(RuntimeError, match="not what forward returned"):
        mlp_cuda.backward(0, 1, y, [y, joined[1:]], inputs)
    with pytest.raises(RuntimeError, match="gradient has shape"):
        mlp_cuda.backward(0, 1, y[1:], [y, joined], inputs)
