import copy
import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import apex
from apex import amp, fp16_utils
from apex._ops.multi_tensor import codes
from apex.optimizers import FusedAdam, FusedLAMB, FusedMixedPrecisionLamb, to_adamw_state_dict
from support import ROOT, no_host_sync
from support.float8 import distance
from support.memory import FailingAllocations
from support.optimizers import are_equal, copies, fill_grads

BF16, BYTE = torch.bfloat16, torch.uint8
BOTH = {"exp_avg_dtype": BYTE, "exp_avg_sq_dtype": BYTE}
FORMATS = {
    "both": BOTH,
    "first": {"exp_avg_dtype": BYTE},
    "second": {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BYTE},
    "first over bfloat16": {"exp_avg_dtype": BYTE, "exp_avg_sq_dtype": BF16},
}
SHAPES = [(37, 29), (), (0, 3), (2100,), (3, 4, 2, 2)]
# A code of m is at most 1/63 of its block's largest, and one of v under 2% apart from the next at these spreads.
ERROR = 0.04
each_format = pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)
each_kind = pytest.mark.parametrize("kind", [FusedAdam, FusedLAMB])


def parameters(device, dtype=torch.float32, shapes=SHAPES):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes]


def train(optimizer, seeds):
    params = optimizer.param_groups[0]["params"]
    for seed in seeds:
        fill_grads(params, seed)
        optimizer.step()
    return params


def joined(tensors):
    return torch.cat([tensor.detach().flatten().float().cpu() for tensor in tensors])


def moments(optimizer, name):
    return joined(state[name] for state in optimizer.state_dict()["state"].values())


def through_a_file(value):
    torch.save(value, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


@each_kind
@each_format
def test_it_follows_float32_moments(device, kind, options):
    start, narrow, wide = parameters(device), kind(parameters(device), **options), kind(parameters(device))
    moves = [joined(train(each, range(6))) - joined(start) for each in (narrow, wide)]
    assert distance(*moves) < ERROR
    for name in ("exp_avg", "exp_avg_sq"):
        assert distance(moments(narrow, name), moments(wide, name)) < 2 * ERROR


def test_the_kernel_and_the_twin_give_the_same_codes(kernel_device, monkeypatch):
    """But for the few values that a last bit tips over."""
    found = []
    for backend in ("triton", "torch"):
        monkeypatch.setenv("APEX_BACKEND", backend)
        (p,) = parameters(kernel_device, shapes=[(8, 500)])
        optimizer, sizes = FusedAdam([p], **BOTH), (torch.randn(8, 500) * torch.arange(8)[:, None]).exp()
        for seed in range(2):
            fill_grads([p], seed)
            p.grad *= sizes.to(p.device) * (torch.arange(500, device=p.device) % 7 > 0)
            optimizer.step()
        found.append(optimizer.state[p])
    for name, value in found[0].items():
        assert (value != found[1][name]).float().mean() < 0.01, name


@each_kind
def test_one_launch_serves_all_and_they_take_under_2_3_bytes(kernel_device, launches, kind):
    params = parameters(kernel_device, BF16, [(4097, 3), (3, 1367), (300,)])
    optimizer = kind(params, stochastic_rounding=True, **BOTH, **{"max_grad_norm": 0} if kind is FusedLAMB else {})
    train(optimizer, [0])
    assert launches.count("_multi_tensor_apply") == (2 if kind is FusedLAMB else 1)
    for p in params:
        assert sum(value.untyped_storage().nbytes() for value in optimizer.state[p].values()) < 2.15 * p.numel()


@pytest.mark.parametrize(("spread", "error"), [(0, 0.05), (1, 0.08), (2, 0.15), (6, 1.0)])
def test_no_step_explodes_however_much_sizes_differ(spread, error):
    """The sizes are log-normal. At the widest, the smallest are beyond a block's span and take shorter steps."""
    sizes, params = (spread * torch.randn(2048)).exp(), [nn.Parameter(torch.zeros(2048)) for _ in range(2)]
    both = [FusedAdam([p], 1.0, eps=1e-30, **options) for p, options in zip(params, (BOTH, {}))]
    for _ in range(1500):
        grad = sizes * torch.randn(2048)
        for p, optimizer in zip(params, both):
            p.data.zero_()
            p.grad = grad
            optimizer.step()
        assert params[0].abs().max() < 2  # in float32, 1.2
    assert distance(*params) < error


@each_format
def test_moments_decay_beside_large_ones_and_zero_stays_zero(options):
    p = nn.Parameter(torch.zeros(512, 4))
    optimizer = FusedAdam([p], 1.0, betas=(0.9, 0.99), **options)
    for step in range(301):
        p.grad = torch.tensor([1.0, 0.0, *[10.0 * (step == 0)] * 2]).expand(512, 4).contiguous()
        optimizer.step()
    m, v = (moments(optimizer, name).view(512, 4) for name in ("exp_avg", "exp_avg_sq"))
    assert not (m[:, 1].any() or v[:, 1].any() or p[:, 1].any())
    assert m[:, 2:].abs().max() < 1e-12
    assert v[:, 2:].mean().item() == pytest.approx(0.99**300, rel=0.02)


@pytest.mark.parametrize("bad", [1e25, math.inf, math.nan, 1e-22])
def test_an_extreme_gradient_spoils_no_neighbour(device, bad):
    runs = []
    for value in (bad, 0.0):
        (p,) = parameters(device, shapes=[(64,)])
        optimizer = FusedAdam([p], **BOTH)
        fill_grads([p], 0)
        p.grad[5] = value
        optimizer.step()
        runs.append(train(optimizer, [1, 2])[0].detach()[torch.arange(64) != 5])
    assert torch.equal(*runs)


@given(st.integers(1, 100), st.floats(0, 12), st.floats(-40, 40), st.booleans(), st.integers(0, 99))
def test_decoding_to_bfloat16_loses_nothing(count, spread, level, is_noisy, seed):
    torch.manual_seed(seed)
    v = (spread * torch.randn(count) + level).exp() * (torch.rand(count) > 0.1)
    noise = torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32) if is_noisy else None

    def round_trip(m, v, noise, dtype):
        found, headers = codes.encode(m, v, True, noise)
        v = codes.decode_second(found[3], headers, torch.empty(count, dtype=dtype))
        return codes.decode_first(found[2], headers, v, torch.empty(count, dtype=dtype)), v

    m = v.sqrt() * torch.randn(count)
    exact, saved = (round_trip(m, v, noise, dtype) for dtype in (torch.float32, BF16))
    assert are_equal(round_trip(*saved, None, torch.float32), exact)
    assert (exact[1] >= v * 0.79)[(v > 1e-37) & (v < 1e38)].all()


@each_kind
@each_format
def test_a_checkpoint_resumes_exactly(device, kind, options):
    options = {**options, "store_param_remainders": True, "clip_grad_norm": 3.0}
    optimizer = kind(parameters(device, BF16), **options)
    resumed = kind(copy.deepcopy(train(optimizer, range(2))), **options)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    pickled = copy.deepcopy(optimizer)
    wanted = train(optimizer, range(2, 4))
    assert are_equal(train(resumed, range(2, 4)), wanted) and are_equal(train(pickled, range(2, 4)), wanted)


@pytest.mark.parametrize("other", [{}, {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16}, *FORMATS.values()], ids=str)
def test_checkpoints_convert_both_ways(other):
    for first, second in ((BOTH, other), (other, BOTH)):
        source, target = FusedAdam(parameters("cpu"), **first), FusedAdam(parameters("cpu"), **second)
        train(source, range(3))
        target.load_state_dict(source.state_dict())
        for name in ("exp_avg", "exp_avg_sq"):
            assert distance(moments(target, name), moments(source, name)) < ERROR / 2
            assert {state[name].dtype for state in target.state.values()} == {second.get(f"{name}_dtype", torch.float)}
        train(target, [3])


def test_adamw_continues_from_it():
    optimizer = FusedAdam(parameters("cpu"), **BOTH)
    adamw = torch.optim.AdamW(copy.deepcopy(train(optimizer, range(3))))
    adamw.load_state_dict(to_adamw_state_dict(optimizer.state_dict()))
    start = joined(optimizer.param_groups[0]["params"])
    assert distance(*(joined(train(each, [3])) - start for each in (adamw, optimizer))) < 2**-8


def test_blocks_stay_with_their_codes_when_the_model_changes_its_layout(device):
    models = [nn.Conv2d(8, 8, 3, bias=False).to(device)]
    models.append(copy.deepcopy(models[0]))
    both = [FusedAdam(model.parameters(), **BOTH) for model in models]
    for seed in range(3):
        for model, optimizer in zip(models, both):
            fill_grads([model.weight], seed)
            model.weight.grad *= torch.arange(9.0, device=device).view(3, 3).exp()
            models[1].to(memory_format=torch.channels_last if seed else torch.contiguous_format)
            optimizer.step()
    assert torch.equal(models[0].weight, models[1].weight)
    state = both[0].state[models[0].weight]
    state["moment_headers"] = state["moment_headers"][1:]
    with pytest.raises(RuntimeError, match="headers of the 8-bit moments"):
        both[0].step()


def test_a_step_that_runs_out_of_memory_changes_nothing():
    optimizer = FusedAdam(parameters("cpu"), **BOTH)
    params = train(optimizer, [0])
    for allowed in range(9):
        before = copies([*params, *(value for state in optimizer.state.values() for value in state.values())])
        try:
            with FailingAllocations(allowed, least=32):
                optimizer.step()
            return
        except torch.OutOfMemoryError:
            assert are_equal(before, [*params, *(v for state in optimizer.state.values() for v in state.values())])
    pytest.fail("it allocates without end")


@pytest.mark.parametrize("way", ["optimize", "O2", "FP16_Optimizer"])
def test_it_trains_a_model_and_resumes(device, way):
    def built():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 40), nn.Linear(40, 1)).to(device)
        if way == "optimize":
            return apex.optimize(model, torch.optim.AdamW(model.parameters(), 0.01), precision="bf16", moments="8bit")
        optimizer = FusedAdam((model if way == "O2" else model.half()).parameters(), 0.01, **BOTH)
        if way == "O2":
            return amp.initialize(model, optimizer, opt_level="O2", loss_scale=4.0, verbosity=0)
        return model, fp16_utils.FP16_Optimizer(optimizer, 4.0, verbose=False)

    def losses(model, optimizer, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            loss = (model(torch.eye(8).to(model[0].weight)).float() - 1).square().mean()
            if way == "O2":
                with amp.scale_loss(loss, optimizer) as scaled:
                    scaled.backward()
            else:
                loss.backward() if way == "optimize" else optimizer.backward(loss)
            optimizer.step()
            yield loss.item()

    first, *_, last = losses(*(run := built()), 5)
    assert last < first / 2
    assert {state["exp_avg_sq"].dtype for state in run[1].state.values()} == {BYTE}
    saved, wanted = through_a_file([part.state_dict() for part in run]), list(losses(*run, 3))
    for part, state in zip(resumed := built(), saved):
        part.load_state_dict(state)
    assert list(losses(*resumed, 3)) == wanted


def test_optimize_converts_the_moments_that_there_are():
    model = nn.Linear(8, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    train(optimizer, range(2))
    before = moments(optimizer, "exp_avg")
    for choice, dtype in (("8bit", BYTE), ("bf16", BF16), ("8bit", BYTE)):
        apex.optimize(model, optimizer, moments=choice)
        assert optimizer.state[model.weight]["exp_avg"].dtype == dtype
        assert distance(moments(optimizer, "exp_avg"), before) < ERROR / 2
    assert "8-bit moments" in str(apex.explain(model))
    with pytest.raises(ValueError, match="not for FusedMixedPrecisionLamb"):
        apex.optimize(model, FusedMixedPrecisionLamb(model.parameters()), moments="8bit")


def test_the_first_format_opens():
    """A state dict, and `optimizer.state` itself, as pickles hold it."""
    saved = torch.load(ROOT / "tests/data/8_bit_moments-1.pt", weights_only=True)
    train(wide := FusedAdam(parameters("cpu")), range(3))
    for state in (saved["state_dict"]["state"], saved["state"]):
        (optimizer := FusedAdam(parameters("cpu"), **BOTH)).load_state_dict({**saved["state_dict"], "state": state})
        for name in ("exp_avg", "exp_avg_sq"):
            assert torch.equal(moments(optimizer, name), joined(s[name] for s in saved["state_dict"]["state"].values()))
            assert distance(moments(optimizer, name), moments(wide, name)) < 2 * ERROR


def test_it_never_waits_and_replays_in_a_graph(gpu):
    eager, graphed = (FusedAdam(parameters(gpu), capturable=True, clip_grad_norm=1.0, **BOTH) for _ in range(2))
    wanted, got = train(eager, [0]), train(graphed, [0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for _ in range(3):
        graphed.load_state_dict(graphed.state_dict())
        graph.replay()
        with no_host_sync():
            eager.step()
    assert are_equal(got, wanted)


@pytest.mark.huge
def test_over_2_to_the_31_elements(gpu):
    p = nn.Parameter(torch.zeros(2**31 + 4099, dtype=BF16, device=gpu))
    p.grad = torch.ones_like(p)
    p.grad[-5:] = -4
    optimizer = FusedAdam([p], 1.0, **BOTH)
    for _ in range(2):
        optimizer.step()
    assert p[-8:].tolist() == pytest.approx([-2] * 3 + [2] * 5, rel=0.02)
