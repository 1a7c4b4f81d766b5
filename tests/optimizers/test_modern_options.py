import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from apex import amp
from apex._ops.multi_tensor import formats
from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD, _storage, to_adamw_state_dict
from support import ROOT, assert_close, no_host_sync
from support.optimizers import (
    LAYOUTS,
    Declaration,
    Reference,
    adam_update,
    are_equal,
    canaries_are_alive,
    copies,
    fill_grads,
    laid_out,
    lamb_update,
    make_params,
)

pytestmark = pytest.mark.filterwarnings("ignore:GradScaler is going to stop")

BF16 = torch.bfloat16
RULES = {"adam": Declaration(FusedAdam, adam_update), "lamb": Declaration(FusedLAMB, lamb_update, {"max_grad_norm": 0})}
MOMENTS = {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16}
MODES = {
    "clip": {"clip_grad_norm": 2.0},
    "remainders": {"store_param_remainders": True},
    "stochastic": {"stochastic_rounding": True, "rounding_seed": 5},
    "moments": {"exp_avg_sq_dtype": BF16},
    "remainders-all": {"store_param_remainders": True, "clip_grad_norm": 2.0, **MOMENTS},
    "stochastic-all": {"stochastic_rounding": True, "clip_grad_norm": 2.0, **MOMENTS},
}
each_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def train(optimizer, seeds):
    for seed in seeds:
        fill_grads(params_of(optimizer), seed)
        optimizer.step()
    return params_of(optimizer)


def clones(params, dtype=None):
    return [nn.Parameter(p.detach().to(dtype or p.dtype, copy=True)) for p in params]


def master_of(optimizer, p):
    """Put together from integers, without the code under test."""
    low = optimizer.state[p]["param_remainder"].int()
    return ((p.detach().view(torch.int16).int() << 16) + low).view(torch.float32)


def through_a_file(value):
    torch.save(value, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), map_location="cpu", weights_only=True)


@each_rule
@pytest.mark.parametrize(("limit", "lambs_own"), [(2.0, 0), (100.0, 0), (2.0, 1.0), (1.0, 2.0)])
def test_clipping_is_global_and_leaves_the_gradients(device, rule, limit, lambs_own):
    params, own = make_params(device), {"max_grad_norm": lambs_own} if rule.kind is FusedLAMB else {}
    optimizer = rule.make([{"params": params[:1]}, {"params": params[1:]}], clip_grad_norm=limit, **own)
    in_effect = min(limit, own.get("max_grad_norm") or limit)
    reference = Reference(Declaration(None, rule.update, {"max_grad_norm": in_effect}), params)
    for seed in range(3):
        fill_grads(params, seed)
        grads = copies(p.grad for p in params)
        reference.step()
        optimizer.step()
        assert are_equal([p.grad for p in params], grads)
        assert optimizer.grad_norm.device == device
        assert_close(optimizer.grad_norm, torch.cat([grad.double().flatten() for grad in grads]).norm())
    for p, wanted in zip(params, reference.values):
        assert_close(p, wanted)


@each_rule
@pytest.mark.parametrize("way", ["step", "unscale_", "no scaler"])
def test_clipping_unscales_and_skips_an_overflow(device, rule, way):
    params = make_params(device)
    optimizer, plain = (rule.make(each, clip_grad_norm=2.0) for each in (params, clones(params)))
    scaler = torch.amp.GradScaler(device.type, init_scale=64.0, enabled=way != "no scaler")
    for seed in range(4):
        fill_grads(params, seed)
        for p in params:
            p.grad = scaler.scale(p.grad)
        if seed == 1:
            params[1].grad[7] = torch.nan
        if way == "unscale_":
            scaler.unscale_(optimizer)
        grads = copies(p.grad for p in params)
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.grad_norm.isfinite() == (seed != 1)
        assert torch.equal(params[0].grad, grads[0])
    torch.testing.assert_close(params, train(plain, [0, 2, 3]))
    torch.testing.assert_close(optimizer.grad_norm, plain.grad_norm)
    assert (int(optimizer.param_groups[0]["step"]), scaler.get_scale()) == (3, 1 if way == "no scaler" else 32)


def test_a_scaled_and_clipped_step_reads_the_gradients_twice(kernel_device, launches):
    params, scaler = make_params(kernel_device, BF16), torch.amp.GradScaler(kernel_device.type)
    optimizer = FusedAdam(params, **MODES["remainders-all"])
    fill_grads(params)
    scaler.scale(params[0].sum())
    launches.clear()
    scaler.step(optimizer)
    assert launches.count("_multi_tensor_apply") == 2


@each_rule
@pytest.mark.parametrize("extra", [{}, MOMENTS], ids=["alone", "with bfloat16 moments"])
def test_remainders_equal_float32_masters_bit_for_bit(device, rule, extra):
    params = make_params(device, BF16, [(7, 5), (), (3000,)])
    masters = clones(params, torch.float32)
    optimizer, wide = rule.make(params, store_param_remainders=True, **extra), rule.make(masters, **extra)
    for seed in range(4):
        train(optimizer, [seed])
        for master, p in zip(masters, params):
            master.grad = p.grad.float()
        wide.step()
    for master, p in zip(masters, params):
        if rule.kind is FusedAdam:
            assert torch.equal(master_of(optimizer, p), master)
        else:  # whose norms may be summed in chunks of another size
            assert_close(master_of(optimizer, p), master.double())
        assert ((p.double() - master).abs() <= (master.bfloat16().double() - master).abs() + 1e-6).all()


def test_remainders_follow_the_masters_of_master_weights(device):
    params = make_params(device, BF16, [(5000,)])
    optimizer = FusedAdam(params, store_param_remainders=True, clip_grad_norm=2.0)
    wide = FusedAdam(clones(params), master_weights=True, clip_grad_norm=2.0)
    train(optimizer, range(4))
    train(wide, range(4))
    assert torch.equal(master_of(optimizer, params[0]), wide.param_groups_master[0]["params"][0])


@given(st.lists(st.integers(-(2**31), 2**31 - 1) | st.sampled_from([0x3F808000, 0x7F7FFFFF, -1, 0x8000]), min_size=1))
def test_any_float32_survives_being_split(bits):
    values = torch.tensor(bits, dtype=torch.int32).view(torch.float32)
    joined = formats.join(formats.high_half(values), formats.low_half(values))
    torch.testing.assert_close(joined, values, rtol=0, atol=0, equal_nan=True)


def test_a_weight_that_was_set_to_zero_stays_finite(device):
    optimizer = FusedAdam(params := make_params(device, BF16), store_param_remainders=True)
    train(optimizer, [0])
    params[0].detach().zero_()[0].neg_()
    assert train(optimizer, [1])[0].abs().max() < 2e-3


@pytest.mark.parametrize("mode", ["remainders", "stochastic"])
def test_nan_and_infinity_survive_rounding(device, mode):
    p = nn.Parameter(torch.tensor([1.0, torch.inf] * 20, device=device, dtype=BF16))
    p.grad = torch.tensor([torch.nan, 0.0] * 20, device=device, dtype=BF16)
    FusedAdam([p], **MODES[mode]).step()
    assert not p.isfinite().any()


@pytest.mark.parametrize("start", [1.5, -1.5])
def test_stochastic_rounding_is_unbiased_and_independent(device, start):
    """Each step is a tenth of the distance between neighbours, so plain rounding would never move."""
    size, steps, spacing = 8192, 10, 2**-7
    params = [nn.Parameter(torch.full((size,), start, device=device, dtype=BF16)) for _ in range(2)]
    optimizer = FusedAdam(params, lr=spacing / 10, bias_correction=False, betas=(0, 0), stochastic_rounding=True)
    for _ in range(steps):
        for p in params:
            p.grad = torch.ones_like(p)
        optimizer.step()
    moved = (start - torch.stack(params).detach().double()) / spacing
    # Binomial(10, 0.1), within five standard errors.
    assert moved.mean().item() == pytest.approx(1, abs=5 * (0.9 / moved.numel()) ** 0.5)
    assert moved.var().item() == pytest.approx(0.9, abs=0.06)
    assert torch.corrcoef(torch.cat([moved, moved[:1].roll(1)])).triu(1).abs().max() < 5 / size**0.5


def test_bfloat16_moments_keep_small_increments(device):
    p = nn.Parameter(torch.zeros(4096, device=device))
    optimizer = FusedAdam([p], betas=(0.999, 0.999), **MOMENTS)
    optimizer.state[p] = {name: torch.ones_like(p, dtype=BF16) for name in ("exp_avg", "exp_avg_sq")}
    p.grad = torch.zeros_like(p)
    for _ in range(20):
        optimizer.step()
    for moment in optimizer.state[p].values():
        assert (moment.dtype, moment.double().mean().item()) == (BF16, pytest.approx(0.999**20, abs=6e-4))


@each_rule
def test_the_noise_depends_on_the_seed_and_on_no_generator(device, rule):
    params, results = make_params(device, BF16), []
    for torchs_seed, seed in [(0, 0), (1, 0), (0, 1)]:
        before = torch.manual_seed(torchs_seed).get_state()
        results.append(train(rule.make(clones(params), stochastic_rounding=True, rounding_seed=seed), range(2)))
        assert torch.equal(torch.get_rng_state(), before)
    assert [are_equal(results[0], other) for other in results[1:]] == [True, False]


def test_the_kernel_and_its_twin_draw_the_same_noise(kernel_device, monkeypatch):
    results = []
    for backend in ("triton", "torch"):
        monkeypatch.setenv("APEX_BACKEND", backend)
        p = nn.Parameter(torch.full((5, 1000), 1.5, device=kernel_device, dtype=BF16))
        p.grad = torch.ones_like(p)
        FusedAdam([p], lr=2**-8, betas=(0, 0), eps=0, stochastic_rounding=True).step()
        results.append(p)
    assert torch.equal(*results)
    assert len(results[0].unique()) == 2


@each_rule
@given(
    st.lists(st.tuples(st.integers(0, 40), st.sampled_from(LAYOUTS), st.booleans()), min_size=1, max_size=3),
    st.booleans(),
)
def test_any_layouts_and_a_mix_of_dtypes(device, rule, kinds, is_stochastic):
    values = [torch.randn(size, 3).to(device, BF16 if is_half else torch.float32) for size, _, is_half in kinds]
    params = [laid_out(value, kind[1]).requires_grad_() for value, kind in zip(values, kinds)]
    optimizer = rule.make(params, **MODES["stochastic" if is_stochastic else "remainders"])
    reference = Reference(rule, params)
    for seed in range(2):
        fill_grads(params, seed)
        reference.step()
        optimizer.step()
    for p, wanted in zip(params, reference.values):
        assert_close(master_of(optimizer, p) if p.dtype == BF16 and not is_stochastic else p, wanted, roundings=2)
        assert canaries_are_alive(p)


@each_rule
@each_mode
def test_every_mode_resumes_exactly(device, rule, mode):
    optimizer = rule.make(make_params(device, BF16) + make_params(device)[:1], **mode)
    train(optimizer, range(2))
    weights, saved = through_a_file((params_of(optimizer), optimizer.state_dict()))
    resumed = rule.make(clones(weight.to(device) for weight in weights), **{**mode, "rounding_seed": 9})
    resumed.load_state_dict(saved)
    duplicate = copy.deepcopy(optimizer)
    for other in (optimizer, resumed, duplicate):
        assert are_equal(train(other, range(2, 4)), params_of(optimizer))
        torch.testing.assert_close(other.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


@each_rule
def test_no_attribute_passes_for_a_sharded_optimizers_clipping_method(rule):
    assert not hasattr(rule.make(make_params("cpu"), clip_grad_norm=1.0), "clip_grad_norm")


def test_ten_bytes_for_each_parameter():
    optimizer = FusedAdam(params := make_params("cpu", BF16), **MODES["remainders-all"])
    train(optimizer, [0])
    assert sum(t.itemsize for t in (params[0], params[0].grad, *optimizer.state[params[0]].values())) == 10


def test_checkpoints_pass_between_masters_remainders_and_moment_dtypes():
    params = make_params("cpu", BF16)
    wide = FusedAdam(params, master_weights=True)
    train(wide, range(2))
    master = wide.param_groups_master[0]["params"][0]
    master[0, 0], params[0].detach()[0, 0] = 1 + 2**-8, 1  # a tie, rounded to the even side
    narrow = FusedAdam(same := clones(params), store_param_remainders=True, exp_avg_dtype=BF16)
    narrow.load_state_dict(wide.state_dict())
    torch.testing.assert_close(master_of(narrow, same[0]), master, rtol=2**-23, atol=0)
    assert [t.dtype for t in narrow.state[same[0]].values()] == [BF16, torch.float32, torch.int16]
    back = FusedAdam(again := clones(params), master_weights=True)
    back.load_state_dict(narrow.state_dict())
    assert torch.equal(back.param_groups_master[0]["params"][0], master_of(narrow, same[0]))
    assert [t.dtype for t in back.state[again[0]].values()] == [torch.float32] * 3


@pytest.mark.parametrize("mode", ["remainders-all", "stochastic-all"])
def test_the_first_checkpoint_format_resumes(mode):
    saved = torch.load(ROOT / "tests/data/bfloat16_modes-1.pt", weights_only=True)[mode]
    optimizer = FusedAdam(clones(saved["weights"]), **MODES[mode])
    optimizer.load_state_dict(saved["optimizer"])
    assert are_equal(train(optimizer, range(2, 4)), saved["two steps later"])


@pytest.mark.parametrize("kind", [FusedAdam, FusedLAMB])
@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (BF16, {"store_param_remainders": True, "stochastic_rounding": True}, "Choose one"),
        (BF16, {"exp_avg_sq_dtype": torch.float16}, "exp_avg_sq_dtype is torch.float16"),
        (BF16, {"clip_grad_norm": 0}, "clip_grad_norm is 0"),
        (BF16, {"clip_grad_norm": True}, "clip_grad_norm is True"),
        (torch.float16, {"stochastic_rounding": True}, "a parameter is float16"),
        (torch.float16, {"store_param_remainders": True}, "a parameter is float16"),
    ],
)
def test_contradictions_raise(kind, dtype, options, message):
    with pytest.raises(ValueError, match=message):
        kind(make_params("cpu", dtype), **options)


def test_contradictions_with_adams_older_options_raise_before_anything_changes():
    params = make_params("cpu", BF16)
    with pytest.raises(ValueError, match="master_weights and store_param_remainders"):
        FusedAdam(params, master_weights=True, store_param_remainders=True)
    with pytest.raises(ValueError, match="clip_grad_norm cannot be used with the interface of 2019"):
        FusedAdam(params, max_grad_norm=1.0, clip_grad_norm=1.0)
    optimizer, params[2].data = FusedAdam(params, stochastic_rounding=True), params[2].data.half()
    fill_grads(params)
    before = copies(params)
    with pytest.raises(ValueError, match="interface of 2019"):
        optimizer.step(scale=2.0)
    with pytest.raises(ValueError, match="a parameter is float16"):
        optimizer.step()
    assert are_equal(params, before)
    assert not optimizer.state


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_clipping_under_amp_equals_clipping_by_hand(device, level):
    results = []
    for limit in (0.1, None):
        torch.manual_seed(0)
        model, x = nn.Linear(4, 4).to(device), torch.randn(8, 4, device=device)
        optimizer = FusedAdam(model.parameters(), eps=0.1, clip_grad_norm=limit)
        amp.initialize(model, optimizer, opt_level=level, verbosity=0)
        for factor in (0.1, 1e30, 0.2):
            optimizer.zero_grad()
            with amp.scale_loss(model(x).float().square().mean() * factor, optimizer) as scaled:
                scaled.backward()
            if limit is None:
                nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.1)
            optimizer.step()
        results.append(list(amp.master_params(optimizer)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "options", [{}, {"capturable": True, "master_weights": True}, {"clip_grad_norm": 1e9}], ids=str
)
def test_adamw_continues_from_a_converted_state_dict(device, options):
    params = make_params(device)
    optimizer = FusedAdam([{"params": params[:1], "lr": 0.1}, {"params": params[1:]}], weight_decay=0.2, **options)
    train(optimizer, range(3))
    theirs = clones(params)
    adamw, saved = torch.optim.AdamW([{"params": theirs[:1]}, {"params": theirs[1:]}]), optimizer.state_dict()
    adamw.load_state_dict(to_adamw_state_dict(saved))
    assert saved["param_groups"][0]["step"] == 3
    torch.testing.assert_close(train(adamw, range(3, 6)), train(optimizer, range(3, 6)))


def test_what_adamw_could_not_continue_raises():
    params = make_params("cpu")
    for optimizer in (FusedAdam(params, bias_correction=False), FusedLAMB(params), FusedSGD(params, lr=0.1)):
        with pytest.raises(ValueError, match="could not continue"):
            to_adamw_state_dict(optimizer.state_dict())


@each_rule
@pytest.mark.parametrize("mode", ["remainders-all", "stochastic-all"])
def test_a_step_never_waits_and_a_graph_draws_new_noise(gpu, rule, mode):
    params = make_params(gpu, BF16)
    eager, graphed = rule.make(params, **MODES[mode]), rule.make(clones(params), **MODES[mode])
    train(eager, [0])
    train(graphed, [0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for _ in range(3):
        graph.replay()
        with no_host_sync():
            eager.step()
    assert are_equal(params, params_of(graphed))
    assert graphed.grad_norm == eager.grad_norm


@pytest.mark.huge
def test_over_two_billion_elements(gpu):
    p = nn.Parameter(torch.full((2**31 + 4099,), 1.5, dtype=BF16, device=gpu))
    p.grad = torch.ones_like(p)
    optimizer = FusedAdam([p], lr=2**-9, eps=0, store_param_remainders=True, clip_grad_norm=1e9, **MOMENTS)
    optimizer.step()
    low = optimizer.state[p]["param_remainder"]
    assert (p.min().item(), p.max().item(), low.min().item(), low.max().item()) == (1.5, 1.5, -(2**14), -(2**14))
    assert optimizer.state[p]["exp_avg"][-4099:].float().mean().item() == pytest.approx(0.1, abs=3e-5)


def test_a_new_storage_format_needs_only_its_class_and_an_entry(monkeypatch):
    monkeypatch.setitem(_storage.MOMENT_FORMATS, torch.float16, _storage.MomentFormat(torch.float16))
    optimizer = FusedAdam(params := make_params("cpu"), exp_avg_dtype=torch.float16)
    wide = FusedAdam(clones(params))
    train(wide, [0])
    optimizer.load_state_dict(wide.state_dict())
    train(optimizer, [1]), train(wide, [1])
    _storage._storage.cache_clear()
    for ours, wanted in zip(optimizer.state.values(), wide.state.values(), strict=True):
        assert ours["exp_avg"].dtype == torch.float16
        assert_close(ours["exp_avg"], wanted["exp_avg"], roundings=2)
