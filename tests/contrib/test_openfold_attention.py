import pytest
import torch

from apex.contrib import openfold_triton
from apex.contrib.openfold_triton import AttnBiasJIT, AttnNoBiasJIT, AttnTri, CanSchTriMHA, mha
from apex.contrib.openfold_triton._layer_norm_config_ampere import _auto_tuned_config_ampere
from apex.contrib.openfold_triton._layer_norm_config_hopper import _auto_tuned_config_hopper
from support.layers import DTYPES, assert_matches

ROUNDINGS = 7  # the bias, probabilities and output, then the gradients of probabilities, scores, bias and its sum


def formula(q, k, v, bias=0.0, mask=None, inf=1e9):
    hiding = 0.0 if mask is None else (mask.double().cpu() - 1) * inf
    return (q @ k.mT / q.shape[-1] ** 0.5 + bias + hiding).softmax(-1) @ v


def random_mask(shape, device):
    return ((torch.rand(shape) < 0.7) | (torch.arange(shape[-1]) == 1)).to(device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "keys", "bias_shape", "mask_shape", "layout"),
    [
        ((1, 3, 2, 16, 8), 16, (1, 1, 2, 16, 16), (1, 3, 1, 1, 16), "contiguous"),
        ((2, 3, 2, 5, 6), 9, (2, 3, 2, 5, 9), (2, 1, 1, 1, 9), "transposed"),
        ((3, 2, 7, 8), 7, (7, 7), (3, 1, 7, 7), "sliced"),
        ((1, 260, 8), 12, (1, 260, 12), (12,), "offset"),
    ],
)
def test_output_and_gradients_with_a_float32_bias(device, dtype, shape, keys, bias_shape, mask_shape, layout):
    tensors = [torch.randn(*shape[:-2], length, shape[-1]).to(device, dtype) for length in (shape[-2], keys, keys)]
    bias, mask = (
        torch.randn(bias_shape).to(device, torch.promote_types(dtype, torch.float32)),
        random_mask(mask_shape, device),
    )

    @torch.autocast(device.type, torch.bfloat16)
    def function(q, k, v, bias):
        return AttnTri(q, k, v, mask.to(dtype), bias, 1e9, False)

    assert assert_matches(function, lambda *t: formula(*t, mask), [*tensors, bias], ROUNDINGS, layout).dtype == dtype


def test_each_name_without_a_mask_or_a_bias_and_with_a_small_inf(device):
    *qkv, bias = (torch.randn(shape, device=device) for shape in [(1, 3, 2, 8, 8)] * 3 + [(1, 1, 2, 8, 8)])
    mask = random_mask((1, 3, 1, 1, 8), device)
    assert_matches(AttnTri, formula, qkv, ROUNDINGS)
    assert_matches(lambda q, k, v, bias: AttnTri(q, k, v, None, bias), formula, [*qkv, bias], ROUNDINGS)
    assert_matches(lambda *t: AttnNoBiasJIT(*t, mask, torch.inf), lambda *t: formula(*t, mask=mask), qkv, ROUNDINGS)
    assert_matches(
        lambda *t: AttnBiasJIT(*t[:3], mask, t[3], 2.0), lambda *t: formula(*t, mask, 2.0), [*qkv, bias], ROUNDINGS
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_query_with_every_key_hidden(device, dtype):
    qkv, mask = list(torch.randn(3, 1, 2, 2, 8, 8).to(device, dtype)), random_mask((1, 2, 1, 1, 8), device).float()
    mask[0, 0] = 0
    assert_matches(lambda *t: AttnTri(*t, mask), lambda *t: formula(*t, mask=mask), qkv, ROUNDINGS)


def test_compiled_and_empty():
    *qkv, bias = (torch.randn(shape) for shape in [(1, 3, 2, 8, 4)] * 3 + [(1, 1, 2, 8, 8)])
    mask, compiled = random_mask((1, 3, 1, 1, 8), "cpu"), torch.compile(AttnTri, fullgraph=True, backend="aot_eager")
    assert_matches(lambda *t: compiled(*t[:3], mask, t[3]), lambda *t: formula(*t, mask), [*qkv, bias], ROUNDINGS)
    assert AttnTri(*[x[:, :0] for x in qkv], mask[:, :0], bias).shape == (1, 0, 2, 8, 4)


def test_bad_input():
    q = torch.ones(1, 3, 2, 8, 4)
    with pytest.raises(RuntimeError, match=r"mask has shape \(1, 3, 8\)"):
        AttnTri(q, q, q, torch.ones(1, 3, 8))
    with pytest.raises(RuntimeError, match="q, k and v have shapes"):
        AttnTri(q, q.mT, q)
    with pytest.raises(RuntimeError, match="v has dtype"):
        AttnTri(q, q, q.half())


def test_what_the_script_reads_at_start_up():
    assert CanSchTriMHA([1, 7, 4, 100, 24], has_bias=False, inf=1e4) and not CanSchTriMHA([7, 24])
    assert [mha.is_enabled(), mha.enable() or mha.is_enabled(), mha.disable() or mha.is_enabled()] == [
        False,
        True,
        False,
    ]
    for table in (_auto_tuned_config_ampere, _auto_tuned_config_hopper):
        assert [table[degree].keys() for degree in (0, 2, 4, 8)] == [
            openfold_triton._tuneable_triton_kernels.keys()
        ] * 4
