import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from apex.contrib.conv_bias_relu import ConvBias, ConvBiasMaskReLU, ConvBiasReLU, ConvFrozenScaleBiasReLU
from support.layers import DTYPES, assert_matches, layouts, small_integers


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def convolution(x, weight, padding, stride):
    windows = F.pad(x, [padding] * 4).unfold(2, weight.shape[2], stride).unfold(3, weight.shape[3], stride)
    return torch.einsum("bchwrs,kcrs->bkhw", windows, weight)


def cases(x, weight, bias, padding, stride, mask_dtype=torch.int8):
    """(function, formula, tensors) for each callable. Halves keep every ReLU's input away from 0."""
    bias = bias + 0.5
    mask = torch.rand(convolution(x, weight, padding, stride).shape) < 0.7
    given_mask, scale, shift = mask.to(x.device, mask_dtype), torch.full_like(bias, -2), bias.double().cpu()

    def conv(x, w, b):
        return convolution(x, w, padding, stride) + b.reshape(-1, 1, 1)

    return [
        (lambda *t: ConvBias(*t, padding, stride), conv, [x, weight, bias]),
        (lambda *t: ConvBiasReLU(*t, padding, stride), lambda *t: conv(*t).relu(), [x, weight, bias]),
        (
            lambda *t: ConvBiasMaskReLU(*t, given_mask, padding, stride),
            lambda *t: (conv(*t) * mask).relu(),
            [x, weight, bias],
        ),
        (
            lambda *t: ConvFrozenScaleBiasReLU(*t, scale, bias, padding, stride),
            lambda x, w: conv(x, -2 * w, shift).relu(),
            [x, weight],
        ),
    ]


@settings(max_examples=10)
@given(
    channels=st.tuples(st.sampled_from([1, 3, 8]), st.sampled_from([1, 5, 8])),
    kernel=st.sampled_from([(1, 1), (3, 3), (2, 3)]),
    padding=st.integers(0, 2),
    stride=st.integers(1, 2),
    flat_bias=st.booleans(),
    mask_dtype=st.sampled_from([torch.int8, torch.bool, torch.float32]),
    dtype=st.sampled_from(DTYPES),
    layout=layouts,
)
def test_any_shape_and_layout(device, channels, kernel, padding, stride, flat_bias, mask_dtype, dtype, layout):
    torch.manual_seed(0)
    shapes = [
        (2, channels[0], 5, 7),
        (*channels[::-1], *kernel),
        (channels[1],) if flat_bias else (1, channels[1], 1, 1),
    ]
    tensors = [small_integers(*shape).to(device, dtype) for shape in shapes]
    for function, formula, leaves in cases(*tensors, padding, stride, mask_dtype):
        y = assert_matches(function, formula, leaves, 3, layout)
        assert y.dtype == dtype and y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_follows_autocast(device, dtype):
    tensors = [small_integers(*shape).to(device) for shape in [(2, 8, 5, 5), (8, 8, 3, 3), (1, 8, 1, 1)]]
    for function, formula, leaves in cases(*tensors, 1, 1):
        assert assert_matches(torch.autocast(device.type, dtype)(function), formula, leaves, 3).dtype == dtype


def test_vmap_and_compile():
    x, weight, bias = small_integers(2, 3, 5, 5), small_integers(4, 3, 3, 3), small_integers(4)
    for function, _, (_, *parameters) in cases(x, weight, bias, 1, 1):
        want = function(x, *parameters)
        batched = torch.vmap(function, (0, *[None] * len(parameters)))(x[None], *parameters)
        assert torch.equal(batched[0], want)
        assert torch.equal(torch.compile(function, fullgraph=True, backend="eager")(x, *parameters), want)


def test_frozen_scale_and_bias_get_no_gradient():
    tensors = [torch.ones(shape, requires_grad=True) for shape in [(1, 2, 3, 3), (4, 2, 1, 1), (1, 4, 1, 1), (4,)]]
    ConvFrozenScaleBiasReLU(*tensors, 0, 1).sum().backward()
    assert [tensor.grad is not None for tensor in tensors] == [True, True, False, False]


def test_bad_input():
    x, weight, bias = torch.ones(1, 2, 3, 3), torch.ones(4, 2, 1, 1), torch.ones(1, 4, 1, 1)
    with pytest.raises(RuntimeError, match="x has shape"):
        ConvBias(x[:, :1], weight, bias, 0, 1)
    with pytest.raises(RuntimeError, match="weight has dtype"):
        ConvBias(x.half(), weight, bias, 0, 1)
    with pytest.raises(RuntimeError, match="scale has shape"):
        ConvFrozenScaleBiasReLU(x, weight, bias[:, :1], bias, 0, 1)
    with pytest.raises(RuntimeError, match="mask has shape"):
        ConvBiasMaskReLU(x, weight, bias, bias.bool(), 0, 1)
    with pytest.raises(ValueError, match="padding comes first"):
        ConvBiasReLU(x, weight, bias, 1, 0)
