import importlib
import inspect

import pytest
import torch
import torch.nn.functional as F

from apex.contrib.multihead_attn import EncdecMultiheadAttn, SelfMultiheadAttn
from support.layers import assert_matches

ROUNDINGS = 10  # norm, projection, probabilities, heads and output, there and back
WIDTH, HEADS, BATCH = 12, 3, 2
ROWS = {"in": 3 * WIDTH, "kv": 2 * WIDTH, "q": WIDTH, "out": WIDTH}
NAMES = ["self_attn", "encdec_attn", "fast_self_attn", "fast_encdec_attn"]
NAMES += ["fast_self_attn_norm_add", "fast_encdec_attn_norm_add"]


def load(name):
    """The `apply` of its class, which must be the function."""
    module = importlib.import_module(f"apex.contrib.multihead_attn.{name.replace('attn', 'multihead_attn')}_func")
    function = getattr(module, f"{name}_func")
    assert getattr(module, f"{name.title().replace('_', '')}Func").apply is function
    return function


def tensors_for(function):
    shapes = {"query": (5, BATCH, WIDTH), "key": (7, BATCH, WIDTH), "norm_gain": (WIDTH,), "norm_shift": (WIDTH,)}
    for name, rows in ROWS.items():
        shapes |= {f"{name}_weight": (rows, WIDTH), f"{name}_bias": (rows,)}
    names = [name for name in inspect.signature(function).parameters if name in shapes]
    return {name: torch.randn(shapes[name]) * (0.3 if "weight" in name else 1) for name in names}


def call(function, tensors, **options):
    given = {"use_time_mask": False, "is_training": False, "heads": HEADS, "scale": 0.3, "dropout_prob": 0.5}
    return function(*map((given | tensors | options).get, inspect.signature(function).parameters))


def formula(t, scale, shift):
    """`shift` broadcasts to (batch, queries, keys)."""
    u = F.layer_norm(t["query"], (WIDTH,), t["norm_gain"], t["norm_shift"]) if "norm_gain" in t else t["query"]

    def project(x, name):
        return (
            (x @ t[f"{name}_weight"].T + t.get(f"{name}_bias", 0)).unflatten(2, (HEADS, -1, WIDTH // HEADS)).unbind(3)
        )

    q, k, v = (*project(u, "q"), *project(t["key"], "kv")) if "key" in t else project(u, "in")
    probabilities = (torch.einsum("tbhd,sbhd->hbts", q, k) * scale + shift).softmax(3)
    out = torch.einsum("hbts,sbhd->tbhd", probabilities, v).flatten(2) @ t["out_weight"].T + t.get("out_bias", 0)
    return out + t["query"] if "norm_gain" in t else out


def check(name, device, dtype, masking=None, additive=False, without=()):
    function = load(name)
    tensors = {key: value.to(device, dtype) for key, value in tensors_for(function).items() if key not in without}
    keys, mask, shift = len(tensors.get("key", tensors["query"])), None, 0.0
    if masking:
        hidden = (torch.rand(5 if masking == "time" else BATCH, keys) < 0.4) & (torch.arange(keys) != 2)
        added = torch.where(hidden, -torch.inf, torch.randint(-4, 4, hidden.shape) / 2 * additive)
        mask, shift = (added if additive else hidden.byte()).to(device), added.unsqueeze(int(masking == "padding"))
    options = {"use_time_mask": masking != "padding", "mask": mask, "mask_additive": additive}
    assert_matches(
        lambda *values: call(function, dict(zip(tensors, values)), **options),
        lambda *values: formula(dict(zip(tensors, values)), 0.5 if "fast" in name else 0.3, shift),
        list(tensors.values()),
        ROUNDINGS,
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("dtype", "masking"), [(torch.float64, None), (torch.float32, "time"), (torch.half, "padding")]
)
def test_output_and_gradients(device, name, dtype, masking):
    check(name, device, dtype, masking)


@pytest.mark.parametrize("name", ["self_attn", "fast_self_attn"])
@pytest.mark.parametrize("masking", ["time", "padding"])
def test_either_mask_can_be_added(device, name, masking):
    check(name, device, torch.float32, masking, additive=True)


@pytest.mark.parametrize(
    ("name", "absent"), [("self_attn", "in_bias"), ("fast_self_attn", "out_bias"), ("encdec_attn", "q_bias")]
)
def test_each_bias_is_taken_by_itself(device, name, absent):
    check(name, device, torch.float32, without=[absent])


def test_in_training_it_drops_what_the_module_drops(device):
    module, x = (
        SelfMultiheadAttn(WIDTH, HEADS, 0.5, include_norm_add=True).to(device),
        torch.randn(5, 2, WIDTH).to(device),
    )
    weights = dict(zip(("in_weight", "out_weight", "norm_gain", "norm_shift"), module.parameters()), query=x)
    torch.manual_seed(1)
    got = call(load("fast_self_attn_norm_add"), weights, is_training=True)
    torch.manual_seed(1)
    assert torch.equal(got, module(x, None, None)[0]) and 0.3 < (got == x).float().mean() < 0.7


def test_the_norm_runs_on_our_kernel(kernel_device, launches):
    check("fast_encdec_attn_norm_add", kernel_device, torch.float32)
    assert launches


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 5}, "must divide the 12 features"),
        ({"in_weight": torch.ones(24, 12)}, r"needs \(36, 12\)"),
        ({"out_bias": torch.ones(1)}, r"needs \(12,\)"),
        ({"mask": torch.ones(5, 5)}, r"needs \(batch, keys\)"),
        ({"mask": torch.ones(5, 5).byte(), "use_time_mask": True, "mask_additive": True}, "floating-point mask"),
        ({"dropout_prob": 2}, "dropout_prob is 2"),
    ],
)
def test_bad_input(options, message):
    function = load("fast_self_attn")
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(function, tensors_for(function), **options)


def test_cross_attention_without_a_key_does_not_become_self_attention():
    query, encoded = torch.randn(2, 5, BATCH, WIDTH)
    with pytest.raises(TypeError, match="key is None"):
        EncdecMultiheadAttn(WIDTH, HEADS)(query, None, encoded)
