import copy
import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from apex import amp, parallel
from apex.contrib.sparsity import ASP, _permuting
from apex.contrib.sparsity.permutation_lib import Permutation
from apex.contrib.sparsity.permutation_search_kernels import sum_after_2_to_4
from apex.normalization import FusedLayerNorm
from support import assert_close
from support.ranks import on_ranks, the_device
from support.sparsity import DEVICES, is_two_of_four, mask_of, mlp, randomised, register


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def linears(function, reads=16, **parts):
    """`head` reads what `function` makes of the input and of `stem`'s output."""
    return Net(
        lambda m, x: m.head(function(m, m.stem(x), x)), stem=nn.Linear(16, 16), head=nn.Linear(reads, 8), **parts
    )


def convs(*between, head=None):
    head = head or nn.Conv2d(16, 8, 1)
    return Net(lambda m, x: m.head(m.body(x)), body=nn.Sequential(nn.Conv2d(16, 16, 1), *between), head=head)


def with_hook(model):
    model.stem.register_forward_hook(lambda module, args, y: y.cumsum(-1))
    return model


def with_shared_memory(model):
    model.double()
    model.extra.data = model.stem.bias.data
    return model


def tied():
    model = Net(lambda m, x: m.head(m.stem(x)), stem=nn.Linear(16, 16), head=nn.Linear(16, 16))
    model.head.weight = model.stem.weight
    return model


def squeeze_and_excite(m, x):
    y = m.stem(x)
    b, c, _, _ = y.size()
    return m.head(y * m.gate(F.adaptive_avg_pool2d(y, 1).view(b, c)).view(b, c, 1, 1).expand_as(y))


class Subclass(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight * 2, self.bias)


class Flipping(nn.ReLU):
    def forward(self, x):
        return x.flip(-1)


class WithOption(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(16, 16), nn.Linear(16, 8)

    def forward(self, x, scale=None):
        return self.head(self.stem(x).roll(1, -1) if scale is None else self.stem(x))


def vector(*shape):
    return nn.Parameter(torch.empty(shape))


SEQUENCE, IMAGE, PIXEL = (16, 16, 16), (2, 16, 16, 16), (2, 16, 1, 1)
FREE = {
    "identity": (lambda: linears(lambda m, y, x: m.same(y), same=nn.Identity()), SEQUENCE),
    "softmax": (lambda: linears(lambda m, y, x: y.softmax(1)), SEQUENCE),
    "operand": (
        lambda: linears(lambda m, y, x: y * m.gain + m.at[:, :16], gain=vector(16), at=vector(1, 20, 16)),
        SEQUENCE,
    ),
    "fused norm": (lambda: linears(lambda m, y, x: m.norm(y), norm=FusedLayerNorm(16)), SEQUENCE),
    "called twice": (lambda: linears(lambda m, y, x: m.mix(m.mix(y)), mix=nn.Linear(16, 16)), SEQUENCE),
    "subclass": (lambda: linears(lambda m, y, x: m.mix(y), mix=Subclass(16, 16)), SEQUENCE),
    "cat": (lambda: linears(lambda m, y, x: torch.cat([y, m.side(x)], 1), 32, side=nn.Linear(16, 16)), (3, 16)),
    "cat with the input": (lambda: linears(lambda m, y, x: torch.cat([x, y], -1), 32), SEQUENCE),
    "gate by halves": (
        lambda: linears(lambda m, y, x: (halves := m.up(x).chunk(2, -1))[0] * halves[1], up=nn.Linear(16, 32)),
        SEQUENCE,
    ),
    "attention": (lambda: linears(lambda m, y, x: y + m.mha(y, y, y)[0], mha=nn.MultiheadAttention(16, 2)), SEQUENCE),
    "transformer": (
        lambda: linears(lambda m, y, x: m.t(y, y), t=nn.Transformer(16, 2, 1, 1, 16, 0.0, batch_first=True)),
        (2, 3, 16),
    ),
    "prelu": (lambda: convs(nn.PReLU(16)), IMAGE),
    "sync batch norm": (lambda: convs(nn.SyncBatchNorm(16)), IMAGE),
    "apex's batch norm": (lambda: convs(parallel.SyncBatchNorm(16)), IMAGE),
    "instance norm": (lambda: convs(nn.InstanceNorm2d(16, affine=True, track_running_stats=True)), IMAGE),
    "one pixel": (lambda: convs(nn.Flatten(), head=nn.Linear(16, 8)), PIXEL),
    "channels last": (lambda: convs(Net(lambda m, y: y.permute(0, 2, 3, 1)), head=nn.Linear(16, 8)), IMAGE),
    "conv3d": (
        lambda: Net(lambda m, x: m.head(m.a(x)), a=nn.Conv3d(1, 16, 1), head=nn.Conv3d(16, 8, 2)),
        (2, 1, 2, 2, 2),
    ),
    "excitation": (
        lambda: Net(squeeze_and_excite, stem=nn.Conv2d(16, 16, 1), gate=nn.Linear(16, 16), head=nn.Conv2d(16, 8, 1)),
        IMAGE,
    ),
    "batch norm 1d": (
        lambda: Net(
            lambda m, x: m.head(m.bn(m.a(x.flatten(1)))),
            a=nn.Linear(6, 16),
            bn=nn.BatchNorm1d(16),
            head=nn.Linear(16, 8),
        ),
        (3, 2, 3),
    ),
}
BLOCKED = {
    "transpose": (lambda: linears(lambda m, y, x: y.transpose(-1, -2)), SEQUENCE),
    "residual from the input": (lambda: linears(lambda m, y, x: x + y), SEQUENCE),
    "batch norm over time": (lambda: linears(lambda m, y, x: m.bn(y), bn=nn.BatchNorm1d(16)), SEQUENCE),
    "prelu over time": (lambda: linears(lambda m, y, x: m.act(y), act=nn.PReLU(16)), SEQUENCE),
    "pool over features": (lambda: linears(lambda m, y, x: F.max_pool1d(y, 3, 1, 1)), SEQUENCE),
    "glu": (lambda: linears(lambda m, y, x: m.glu(m.up(y)), up=nn.Linear(16, 32), glu=nn.GLU()), SEQUENCE),
    "bilinear": (lambda: linears(lambda m, y, x: m.bi(y, y), bi=nn.Bilinear(16, 16, 16)), SEQUENCE),
    "sum of a slice": (lambda: linears(lambda m, y, x: y * y[..., :6].sum(-1, True)), SEQUENCE),
    "cat over time": (
        lambda: linears(
            lambda m, y, x: y * torch.cat([y, m.side(x)], 1).amax(-2, True).sum(-1, True), side=nn.Linear(16, 16)
        ),
        SEQUENCE,
    ),
    "constant": (lambda: linears(lambda m, y, x: y * torch.arange(16.0)), SEQUENCE),
    "only in training": (lambda: linears(lambda m, y, x: y.flip(-1) if m.training else y), SEQUENCE),
    "overridden forward": (lambda: linears(lambda m, y, x: m.act(y), act=Flipping()), SEQUENCE),
    "read outside the graph": (lambda: linears(lambda m, y, x: y * next(m.parameters())[0, 0].item()), SEQUENCE),
    "unreached layer": (lambda: linears(lambda m, y, x: y, other_head=nn.Linear(16, 3)), SEQUENCE),
    "hook": (lambda: with_hook(linears(lambda m, y, x: y)), SEQUENCE),
    "shared memory": (lambda: with_shared_memory(linears(lambda m, y, x: y + m.extra, extra=vector(16))), SEQUENCE),
    "misaligned part": (lambda: linears(lambda m, y, x: torch.cat([x[..., :2], y, x[..., 2:]], -1), 32), SEQUENCE),
    "tied to the input's reader": (tied, SEQUENCE),
    "optional argument": (WithOption, SEQUENCE),
    "local response norm": (lambda: convs(nn.LocalResponseNorm(3)), IMAGE),
    "group norm": (lambda: convs(nn.GroupNorm(4, 16)), IMAGE),
    "grouped producer": (lambda: convs(nn.Conv2d(16, 16, 1, groups=2)), IMAGE),
    "linear over width": (lambda: convs(head=nn.Linear(16, 8)), IMAGE),
    "several pixels": (lambda: convs(nn.Flatten(), head=nn.Linear(64, 8)), (2, 16, 2, 2)),
    "pixel shuffle": (lambda: convs(nn.PixelShuffle(2), nn.PixelUnshuffle(2)), IMAGE),
}


def permuted_layers(model, shape, where="cpu", **options):
    """Permutes, checks that the function is the same in both modes, and names the layers whose columns moved."""
    model, x = randomised(model).to(where).eval(), torch.randn(shape, dtype=torch.float64, device=where)
    original = copy.deepcopy(model)
    register(model, **options)
    assert Permutation.permute_model(model)
    assert not any(module.training for module in model.modules())
    for is_training in (False, True):
        assert_close(model.train(is_training)(x), original.train(is_training)(x), roundings=100)
    along_c, _, missed = Permutation.get_permutation_stats()
    for name in set(along_c) & {"head"}:
        before, after = (m.get_submodule(name).weight.movedim(1, -1).flatten(0, -2) for m in (original, model))
        assert sum_after_2_to_4(after) != sum_after_2_to_4(before)
    assert not set(along_c) & set(missed)
    return along_c


@pytest.mark.parametrize("name", FREE)
def test_channels_move_through(name):
    build, shape = FREE[name]
    assert "head" in permuted_layers(build(), shape)


@pytest.mark.parametrize("knows_rank", [False, True])
@pytest.mark.parametrize("name", BLOCKED)
def test_traps_leave_the_function_alone(name, knows_rank):
    build, shape = BLOCKED[name]
    along_c = permuted_layers(build(), shape, example_inputs=torch.empty(shape) if knows_rank else None)
    assert ("head" in along_c) == (knows_rank and name.endswith("over time"))


def test_an_example_tells_batch_norm_its_axis():
    model = linears(lambda m, y, x: m.bn(y), bn=nn.BatchNorm1d(16))
    assert "head" in permuted_layers(model, (3, 16), example_inputs=(torch.empty(3, 16),))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(inputs, outputs, 3, padding=1), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.bn1, self.bn2, self.relu = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.skip(x)
        return self.relu(out)


@pytest.mark.parametrize("where", DEVICES)
def test_every_pruned_layer_of_a_resnet_is_permuted(where):
    stem = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*stem, Block(16, 16), Block(16, 32), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 8))
    wanted = ["4.conv1", "4.conv2", "5.conv1", "5.conv2", "5.skip", "8"]
    assert permuted_layers(model.to(memory_format=torch.channels_last), (2, 3, 8, 8), where) == wanted


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_blocks(where, norm_first):
    options = {"dim_feedforward": 32, "dropout": 0.0, "batch_first": True, "norm_first": norm_first}
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, **options), 1, enable_nested_tensor=False)
    decoder = nn.TransformerDecoderLayer(16, 2, activation="gelu", **options)
    model = linears(lambda m, y, x: m.decoder(y, m.encoder(y)), encoder=encoder, decoder=decoder)
    permuted_layers(model, (2, 5, 16), where)
    attentions = ["encoder.layers.0.self_attn", "decoder.self_attn", "decoder.multihead_attn"]
    assert Permutation.get_permutation_stats()[2] == ["stem", *(f"{name}.out_proj" for name in attentions)]


def test_grouped_readers_of_several_widths_share_their_gcd():
    parts = {"stem": nn.Conv1d(3, 96, 1), "a": nn.Conv1d(96, 8, 1, groups=2), "b": nn.Conv1d(96, 24, 1, groups=3)}
    model = Net(lambda m, x: torch.cat([m.a(y := m.stem(x)), m.b(y)], 1), **parts)
    assert permuted_layers(model, (2, 3, 2)) == ["a", "b"]


@pytest.mark.parametrize(
    "function", [lambda m, y, x: y if y.sum() > 0 else -y, lambda m, y, x: setattr(m, "last", y) or y]
)
def test_an_untraceable_model_is_pruned_with_a_warning(function):
    model = linears(function)
    before, attributes = model.head.weight.clone(), set(vars(model))
    register(model)
    with pytest.warns(UserWarning, match="cannot trace"):
        assert not Permutation.permute_model(model)
    with pytest.warns(UserWarning, match="cannot trace"):
        ASP.compute_sparse_masks()
    assert is_two_of_four(model.head.weight)
    assert torch.equal(model.head.weight, before * mask_of(model.head))
    assert set(vars(model)) == attributes


def test_a_pruned_model_is_not_permuted_again():
    register(model := mlp(), allow_recompute_mask=True)
    ASP.compute_sparse_masks()
    assert Permutation.get_permutation_stats() == (["2"], ["0"], [])
    before = model[0].weight.clone()
    ASP.compute_sparse_masks()
    assert Permutation.get_permutation_stats() == ([], [], ["2"])
    assert torch.equal(model[0].weight, before)


def test_masks_and_stored_values_follow():
    model, x = mlp().double(), torch.randn(3, 6).double()
    dense = model(x)
    register(model, mask_calculator=lambda w: w.abs() > 0.05, allow_recompute_mask=True, allow_permutation=False)
    ASP.compute_sparse_masks()
    Permutation.permute_model(model)
    assert Permutation.get_permutation_stats()[0] == ["2"]
    assert torch.equal(mask_of(model[2]), model[2].weight != 0)
    ASP.restore_pruned_weights()
    assert_close(model(x), dense)


def test_without_asp():
    model = mlp()
    with pytest.raises(AssertionError, match="set_permutation_params_from_asp"):
        Permutation.permute_model(model)
    before, mask = sum_after_2_to_4(model[2].weight), torch.ones(8, 16, dtype=torch.bool)
    Permutation.set_permutation_params_from_asp(model, [("2", model[2], "weight", model[2].weight, mask, None)], [], 0)
    assert Permutation.permute_model(model)
    assert sum_after_2_to_4(model[2].weight) > before


@pytest.mark.parametrize("is_early", [False, True])
def test_saving_parameters_override_and_write_the_graph(is_early, tmp_path):
    steps = [
        lambda: register(mlp(), allow_permutation=False),
        lambda: ASP.set_permutation_saving_params(True, True, tmp_path),
    ]
    for step in steps[:: -1 if is_early else 1]:
        step()
    ASP.compute_sparse_masks()
    (found,) = json.loads((tmp_path / "model_permutation_graph.json").read_text())["sets"]
    assert {place["tensor"] for place in found["places"]} == {"0.weight", "0.bias", "2.weight"}


@pytest.mark.parametrize("wrapper", ["O1", "O2", "DataParallel", "compile"])
def test_wrapped_models(wrapper):
    model = mlp()
    if wrapper.startswith("O"):
        amp.initialize(model, opt_level=wrapper, verbosity=0)
    else:
        model = nn.DataParallel(model) if wrapper == "DataParallel" else torch.compile(model, backend="eager")
    register(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ASP.compute_sparse_masks()
    assert len(Permutation.get_permutation_stats()[0]) == 1


def test_wide_runs_take_the_search_with_a_time_limit(monkeypatch):
    options = []
    monkeypatch.setattr(_permuting, "search", lambda m, given, report: options.append(given) or list(range(m.shape[1])))
    register(nn.Sequential(nn.Linear(1, 2064), nn.Linear(2064, 8)))
    ASP.compute_sparse_masks()
    assert options == [{"strategy": "progressive channel swap", "progressive_search_time_limit": 120}]


def prune_on_a_rank(rank, is_pipeline):
    torch.manual_seed(0)
    widths = [6, 32, 48, 32, 8][: 3 + rank if is_pipeline else None]
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:])).to(the_device())
    wrapped = model if is_pipeline else nn.parallel.DistributedDataParallel(model)
    Permutation.set_identical_seed(rank)
    register(wrapped, allow_recompute_mask=True)
    ASP.compute_sparse_masks()
    wrapped(torch.ones(6, device=the_device())).sum().backward()
    assert Permutation.get_permutation_stats()[2] == []
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def test_ranks_end_with_the_same_weights_whatever_their_seeds():
    assert torch.equal(*on_ranks(2, prune_on_a_rank, False))


def test_ranks_with_different_models_search_alone():
    assert len({len(weights) for weights in on_ranks(2, prune_on_a_rank, True)}) == 2
