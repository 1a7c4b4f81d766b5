"""The norms take the arguments of torch.nn.LayerNorm and RMSNorm, with the same meaning."""

import pytest
import torch
from torch import nn

from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from apex.transformer import layers
from support import FLOATS, assert_close, torchscript

LAYER_NORMS = [FusedLayerNorm, layers.FusedLayerNorm]
RMS_NORMS = [FusedRMSNorm, MixedFusedRMSNorm]


def results(norm, x, grad):
    x = x.detach().requires_grad_()
    y = norm(x)
    return y, *torch.autograd.grad(y, [x, *norm.parameters()], grad)


def assert_alike(ours, theirs, x):
    nn.init.uniform_(theirs.weight, 0.5, 1.5)
    ours.load_state_dict(theirs.state_dict())
    grad = torch.randn_like(x)
    for got, wanted in zip(results(ours, x, grad), results(theirs, x, grad), strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize("kind", LAYER_NORMS)
def test_a_layer_norm_without_a_bias(kind, memory_efficient, device):
    norm = kind((3, 8), bias=False, memory_efficient=memory_efficient, device=device)
    assert norm.bias is None and list(norm.state_dict()) == ["weight"]
    assert_alike(norm, nn.LayerNorm((3, 8), bias=False, device=device), torch.randn(5, 3, 8, device=device))


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize("kind", RMS_NORMS)
def test_an_rms_norm_without_an_eps(kind, memory_efficient, device):
    norm = kind(24, eps=None, memory_efficient=memory_efficient, device=device)
    assert norm.eps is None
    assert_alike(norm, nn.RMSNorm(24, device=device), 3e-4 * torch.randn(5, 24, device=device))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [lambda norm: norm, torchscript.script], ids=["eager", "script"])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_eps_none_follows_the_dtype(dtype, affine, wrap, device):
    size = 1e-8 if dtype == torch.float64 else 3e-4  # its square is near eps, so a wrong eps shows
    x, options = (size * torch.randn(5, 24, device=device)).to(dtype), {"device": device, "dtype": dtype}
    assert_close(wrap(FusedRMSNorm(24, None, affine, **options))(x), nn.RMSNorm(24, None, affine, **options)(x))


@pytest.mark.parametrize(
    ("kind", "theirs", "options"),
    [(kind, nn.LayerNorm, {"bias": bias}) for kind in LAYER_NORMS for bias in (False, True)]
    + [(FusedLayerNorm, nn.LayerNorm, {"elementwise_affine": False, "bias": True})]
    + [(kind, nn.RMSNorm, {"eps": None}) for kind in RMS_NORMS],
)
def test_made_on_the_meta_device_and_filled_later(kind, theirs, options):
    norm = kind(8, **options, device="meta", dtype=torch.bfloat16)
    assert all(parameter.is_meta for parameter in norm.parameters())
    assert norm(torch.empty(2, 8, device="meta", dtype=torch.bfloat16)).shape == (2, 8)
    norm.to_empty(device="cpu").reset_parameters()
    wanted = theirs(8, **options, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(norm.state_dict(), wanted, rtol=0, atol=0)


def test_repr_shows_the_options():
    assert repr(FusedLayerNorm(8)).endswith("eps=1e-05, elementwise_affine=True)")
    assert repr(FusedLayerNorm(8, bias=False)).endswith("elementwise_affine=True, bias=False)")
    assert repr(FusedRMSNorm(8, eps=None)).endswith("eps=None, elementwise_affine=True)")


def test_what_torch_refuses_is_refused(device):
    with pytest.raises(TypeError, match="eps is None, which only an RMS norm takes"):
        FusedLayerNorm(8, eps=None, device=device)(torch.randn(2, 8, device=device))
    with pytest.raises(TypeError, match="bias"):
        FusedRMSNorm(8, bias=True)


def test_a_mixed_norm_keeps_the_bias_that_its_checkpoints_have():
    assert list(MixedFusedLayerNorm(4, bias=False).state_dict()) == ["weight", "bias"]
