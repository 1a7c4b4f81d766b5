import contextlib
import copy
import gc
import threading
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp, fp16_utils, optimizers
from apex._runtime.torch_private import function_modes
from apex.contrib.optimizers.distributed_fused_adam import (
    DistributedFusedAdam,
    _disable_pre_forward_hook,
    _multi_tensor_copy,
)
from apex.parallel.LARC import LARC
from support import ROOT, assert_close, no_host_sync, torchscript
from support.data_parallel import Branches, data, loss_of, weights_of
from support.optimizers import are_equal
from support.ranks import on_ranks, the_device

pytestmark = pytest.mark.filterwarnings("ignore:GradScaler is going to stop")

RULE = {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-2, "weight_decay": 0.1}
REMAINDERS = {"store_params": False, "store_param_remainders": True, "param_sync_dtype": torch.bfloat16}
STEPS = 5


def sharded(model, **options):
    params = list(model.parameters())
    groups = [{"params": params[:4]}, {"params": params[4:], "weight_decay": 0.0}]
    return DistributedFusedAdam(groups, **{**RULE, "bucket_cap_mb": 100 / 2**20, **options})


def one_process(losses, steps=STEPS, clip=None, skipped=()):
    """The weights after AdamW in float64 on `losses(model, step)`."""
    model = Branches().double()
    params = list(model.parameters())
    optimizer = torch.optim.AdamW([{"params": params[:4]}, {"params": params[4:], "weight_decay": 0.0}], **RULE)
    for step in (step for step in range(steps) if step not in skipped):
        for p in params:
            p.grad = torch.zeros_like(p)
        losses(model, step).backward()
        if clip:
            nn.utils.clip_grad_norm_(params, clip)
        optimizer.step()
    return weights_of(model)


def mean_loss(ranks):
    return lambda model, step: sum(loss_of(model, rank, step) for rank in range(ranks)) / ranks


def train(model, optimizer, rank=0, steps=range(STEPS)):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        optimizer.step()
    return weights_of(model)


def assert_all_close(got, want):
    for mine, wanted in zip(got, want, strict=True):
        assert_close(mine, wanted, roundings=2)


VARIANTS = [
    {},
    {"overlap_grad_sync": False, "pipeline_size": 1},
    {"overlap_param_sync": True},
    {"contiguous_grad_buffer": True, "contiguous_param_buffer": True, "overlap_param_sync": True},
    {"store_params": False, "bucket_cap_mb": 100},
    {"capturable": True},
]


def run_variants(rank):
    variants, ranks = list(VARIANTS), dist.get_world_size()
    if ranks == 4:
        rows, columns = (dist.new_subgroups_by_enumeration(g)[0] for g in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
        variants.append({"distributed_process_group": rows, "redundant_process_group": columns})
        with pytest.raises(RuntimeError, match="has 4 ranks, but distributed_process_group has 2"):
            sharded(Branches(), distributed_process_group=rows)
    models = [Branches(seed=rank).to(the_device()) for _ in variants]
    return [train(model, sharded(model, **options), rank) for model, options in zip(models, variants)]


def assert_as_one_process(results):
    wanted = one_process(mean_loss(len(results)))
    for variants in results:
        for weights, first_ranks in zip(variants, results[0]):
            assert_all_close(weights, wanted)
            assert are_equal(weights, first_ranks)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_with_different_gradients_equal_one_process(ranks):
    assert_as_one_process(on_ranks(ranks, run_variants))


def test_ranks_that_share_a_gpu_equal_one_process(gpu):
    assert_as_one_process(on_ranks(2, run_variants, device=gpu))


def irregular_loss(model, rank, step):
    if (rank, step) == (1, 3):
        return None
    hidden = model.stem(data(rank, step, model))
    for _ in range(1 + (rank + step) % 3):
        hidden = checkpoint(model.middle, hidden.tanh(), use_reentrant=True)
    return (model.left if rank else model.right)(hidden).square().mean()


def irregular(rank, options):
    """Layers that come several times, a rank without any backward pass, and one with a gradient set by hand."""
    model = Branches().to(the_device())
    optimizer = sharded(model, average_grad_sync=False, **options)
    for step in range(STEPS):
        optimizer.zero_grad()
        with optimizer.no_sync(greedy_grad_copy=step % 2 == 0) if step != 1 else contextlib.nullcontext():
            loss_of(model, rank, step).backward()
        if (loss := irregular_loss(model, rank, step)) is not None:
            loss.backward()
        if rank == 2:
            model.gain.grad = (
                torch.tensor(0.25, device=the_device()) if model.gain.grad is None else model.gain.grad.add_(0.25)
            )
        optimizer.grad_sync()
        assert [p.grad for p in model.parameters()] == [None] * 9
        optimizer.step()
    return weights_of(model)


@pytest.mark.parametrize("options", [{}, {"contiguous_grad_buffer": True}, {"capturable": True}], ids=str)
def test_irregular_ranks_neither_hang_nor_mix_up_gradients(options):
    def losses(model, step):
        extra = [loss for rank in range(3) if (loss := irregular_loss(model, rank, step)) is not None]
        return 3 * mean_loss(3)(model, step) + sum(extra) + model.gain / 4

    for weights in on_ranks(3, irregular, options):
        assert_all_close(weights, one_process(losses))


def with_scaler(rank, way, options):
    model = Branches().to(the_device())
    optimizer, scaler = sharded(model, **options), torch.amp.GradScaler(the_device().type, init_scale=64.0)
    for step in range(STEPS):
        optimizer.zero_grad()
        with optimizer.no_sync() if step % 2 else contextlib.nullcontext():
            scaler.scale(loss_of(model, rank, step) * (torch.inf if (rank, step) == (1, 2) else 1)).backward()
        if way != "in step":
            scaler.unscale_(optimizer) if way == "unscale_" else optimizer.unscale_grads(grad_scaler=scaler)
            optimizer.clip_grad_norm(0.1)
            with pytest.raises(RuntimeError, match="already been unscaled"):
                optimizer.unscale_grads(grad_scaler=scaler)
        scaler.step(optimizer)
        scaler.update()
    return weights_of(model), scaler.get_scale(), int(optimizer.state["step"])


@pytest.mark.parametrize("way", ["in step", "unscale_", "unscale_grads"])
@pytest.mark.parametrize("options", [{}, {"capturable": True, "contiguous_grad_buffer": True}], ids=str)
def test_all_ranks_skip_the_overflow_of_one(way, options):
    wanted = one_process(mean_loss(2), clip=way != "in step" and 0.1, skipped=[2])
    for weights, scale, count in on_ranks(2, with_scaler, way, options):
        assert_all_close(weights, wanted)
        assert (scale, count) == (32, STEPS - 1)


@pytest.mark.parametrize("kind", ["proxy", "same groups"])
@pytest.mark.parametrize("factor", [1.0, torch.inf])
def test_a_scaler_may_be_given_a_wrapper(kind, factor, one_rank):
    class Proxy:
        def __getattr__(self, name):
            return getattr(optimizer, name)

    p = nn.Parameter(torch.zeros(4))
    optimizer, scaler = DistributedFusedAdam([p], lr=1.0, eps=1.0), torch.amp.GradScaler("cpu", init_scale=64.0)
    wrapper = (
        Proxy() if kind == "proxy" else types.SimpleNamespace(param_groups=optimizer.param_groups, step=optimizer.step)
    )
    scaler.scale(p.sum() * factor).backward()
    scaler.unscale_(wrapper)
    assert optimizer.grad_norm() == 2 * factor
    scaler.step(wrapper)
    scaler.update()
    assert (p.tolist(), scaler.get_scale()) == (([pytest.approx(-0.5)] * 4, 64) if factor == 1 else ([0] * 4, 32))


@pytest.mark.parametrize("kind", ["patched instance", "own unscale_", "own unscale_, defined later"])
def test_other_scalers_unscale_or_are_refused(kind, one_rank):
    def own():
        def unscale_(self, optimizer):
            record = self._per_optimizer_states[id(optimizer)]
            record["stage"] = type(record["stage"]).UNSCALED

        return type("Own", (torch.amp.GradScaler,), {"unscale_": unscale_})("cpu", init_scale=64.0)

    scaler = own() if kind == "own unscale_" else torch.amp.GradScaler("cpu", init_scale=64.0)
    scaler._unscale_grads_ = lambda *args, plain=scaler._unscale_grads_: plain(*args[:3], True)
    optimizer = DistributedFusedAdam([p := nn.Parameter(torch.zeros(4))])
    scaler = own() if "later" in kind else scaler
    scaler.scale(p.sum()).backward()
    scaler.unscale_(optimizer)
    if "later" in kind:
        with pytest.raises(RuntimeError, match="unscale_grads"):
            scaler.step(optimizer)
    else:
        assert optimizer.grad_norm() == 2


def test_an_abandoned_iterations_overflow_is_forgotten(one_rank):
    model = Branches()
    optimizer = sharded(model)
    for factor in (torch.inf, 1):
        scaler = torch.amp.GradScaler("cpu")
        optimizer.zero_grad()
        scaler.scale(loss_of(model, 0, 0) * factor).backward()
        optimizer.unscale_grads(grad_scaler=scaler) if factor == 1 else scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert optimizer.state["step"] == 1


def on_the_same_data(rank, steps, saved, options):
    """The mean of equal gradients on 1, 2 or 4 ranks is exact, so the number of ranks must not show."""
    model = Branches().to(the_device(), torch.bfloat16 if "store_param_remainders" in options else torch.float32)
    optimizer = sharded(model, **options)
    if saved:
        optimizer.load_state_dict(saved[1])
        model.load_state_dict(saved[0])
    train(model, optimizer, 0, range(*steps))
    return model.state_dict(), optimizer.state_dict()


@pytest.mark.parametrize("options", [{}, REMAINDERS], ids=["masters", "remainders"])
def test_a_checkpoint_resumes_on_another_number_of_ranks(options):
    first, second = on_ranks(2, on_the_same_data, (0, 3), None, options)
    torch.testing.assert_close(first[1]["state"], second[1]["state"], rtol=0, atol=0)
    whole = on_ranks(1, on_the_same_data, (0, 6), None, options)[0]
    for ranks in (1, 3, 4):
        resumed = on_ranks(ranks, on_the_same_data, (3, 6), first, {**options, "bucket_cap_mb": 1})[-1]
        torch.testing.assert_close(resumed[1]["state"], whole[1]["state"])


def live_bytes():
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor and item.device == the_device()]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def bytes_held(rank):
    model = nn.Sequential(*(nn.Linear(61, 61) for _ in range(9))).to(the_device())
    before = live_bytes()
    optimizer = DistributedFusedAdam(model.parameters(), bucket_cap_mb=0.05)
    model(torch.ones(61, device=the_device())).sum().backward()
    optimizer.step()
    return (live_bytes() - before) / sum(p.numel() for p in model.parameters())


def test_each_rank_holds_its_share_of_masters_moments_and_gradients():
    assert on_ranks(3, bytes_held) == pytest.approx([16 / 3] * 3, rel=0.02)


def in_a_thread(function, x):
    results = []
    stream = torch.cuda.current_stream() if x.is_cuda else None

    def run():
        with torch.cuda.stream(stream):
            results.append(function(x))

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return results[0]


def overlapping(rank, options):
    """Every way to read the weights right after a step, against a twin that does not overlap."""
    models = [
        nn.Sequential(nn.Embedding(9, 8), *(nn.Linear(8, 8) for _ in range(4))).to(the_device()) for _ in range(2)
    ]
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [
        DistributedFusedAdam(model.parameters(), lr=0.1, bucket_cap_mb=1e-4, overlap_param_sync=overlaps, **options)
        for model, overlaps in zip(models, (False, True))
    ]
    tokens, members = torch.tensor([rank, 5], device=the_device()), dict(vars(nn.Parameter))
    for optimizer in optimizers if options else ():
        optimizer.init_param_buffer()
    aliases = {model: model[2].weight.detach()[3:].t() for model in models}
    scripts = {model: torchscript.script(model) if torchscript.EXISTS else model for model in models}
    compiled = {model: torch.compile(lambda m=model: m[1].bias + m(tokens), backend="eager") for model in models}
    uses = [
        lambda model: model(tokens),
        lambda model: model[3].weight.data.clone(),
        lambda model: torch.cat([p.flatten() for p in model.parameters()]),
        lambda model: nn.functional.linear(torch.ones(8, device=the_device()), weight=model[4].weight),
        lambda model: model.state_dict()["0.weight"].clone(),
        lambda model: copy.deepcopy(model)[1].bias,
        lambda model: aliases[model] + 0,
        lambda model: torch.tensor(model[1].bias.tolist()),
        lambda model: torch.vmap(lambda x: x * model[1].bias)(torch.ones(2, 8, device=the_device())),
        lambda model: in_a_thread(model, tokens),
        lambda model: scripts[model](tokens),
        lambda model: compiled[model](),
    ]

    def step_and(use, model, optimizer):
        optimizer.zero_grad()
        model(tokens).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return use(model)

    for use in uses:
        assert torch.equal(*(step_and(use, *pair) for pair in zip(models, optimizers)))

    def under_way(*_):
        return sum(gather.params_bucket is not None for gather in optimizers[1]._params_buckets.values())

    counts = [step_and(under_way, models[1], optimizers[1])]
    assert all(type(p) is nn.Parameter for p in models[1].parameters())
    assert dict(vars(nn.Parameter)) == members
    with _disable_pre_forward_hook(models[1][0].weight):
        models[1][0].weight.data_ptr()
        counts.append(under_way())
    for layer in models[1]:
        layer.register_forward_hook(lambda *_: counts.append(under_way()))
    models[1](tokens).tolist()
    models[0](tokens)  # a GPU has run the last copy by now
    assert (function_modes(), len(nn.modules.module._global_forward_pre_hooks)) == ([], 0)
    with torch.device("cpu"):
        assert step_and(under_way, models[1], optimizers[1]) == 0
    return counts[:7]


@pytest.mark.parametrize("options", [{}, {"contiguous_param_buffer": True}], ids=str)
def test_gathers_overlap_the_next_forward_and_no_use_sees_a_stale_weight(options):
    assert on_ranks(2, overlapping, options) == [[5, 5, 4, 3, 2, 1, 0]] * 2


def leaving_at_once(rank):
    model = Branches().to(the_device())
    optimizer = sharded(model, overlap_param_sync=True)
    loss_of(model, rank, 0).backward()
    optimizer.step()
    del optimizer
    dist.destroy_process_group()
    return weights_of(model)


def test_weights_arrive_although_the_optimizer_and_the_group_are_gone():
    for weights in on_ranks(2, leaving_at_once):
        assert_all_close(weights, one_process(mean_loss(2), steps=1))


def test_buckets_leave_during_backward(one_rank, monkeypatch):
    model, sent, counts = Branches(), [], []
    optimizer = sharded(model)
    send = optimizer._send
    monkeypatch.setattr(optimizer, "_send", lambda number: sent.append(number) or send(number))
    model.stem.weight.register_hook(lambda _: counts.append(len(sent)))
    for _ in range(3):
        sent.clear()
        optimizer.zero_grad()
        model(data(0)).sum().backward()
        optimizer.step()
        assert sorted(sent) == list(range(len(optimizer.state["buckets"])))
    assert counts[0] == 0 < counts[1] == counts[2]


@pytest.mark.parametrize("write", [lambda view: view.add_(3), lambda view: view.data.add_(3)])
def test_what_is_added_to_a_view_counts(one_rank, device, write):
    model = Branches().to(device)
    optimizer = sharded(model, contiguous_grad_buffer=True)
    view = optimizer.grad_buffer_view(model.right.bias)
    for _ in range(2):
        optimizer.zero_grad()
        model.left.bias.sum().backward()
        write(view)
        assert optimizer.grad_buffer_view(model.left.bias).tolist() == [1] * 3
        assert optimizer.grad_norm().item() == pytest.approx(30**0.5)
        optimizer.step()


def test_the_norm_sees_gradients_set_by_hand_and_is_cached_until_they_change(one_rank, device):
    model = Branches().to(device)
    optimizer = sharded(model)
    model.gain.grad, model.left.bias.grad = torch.tensor(4.0, device=device), torch.tensor([3.0, 0, 0], device=device)
    norms = [optimizer.grad_norm(model.gain), optimizer.grad_norm(), optimizer.grad_norm(force=True)]
    model.gain.grad = torch.tensor(-4.0, device=device)
    assert [norm.item() for norm in (*norms, optimizer.grad_norm())] == [4, 4, 5, 3]


def test_frozen_parameters_stay_and_new_ones_join(one_rank, device):
    model, extra = Branches().to(device), nn.Parameter(torch.ones(3, device=device))
    model.middle.requires_grad_(False)
    optimizer, before = sharded(model), model.middle.weight.clone()
    train(model, optimizer, steps=[0])
    optimizer.load_state_dict(optimizer.state_dict())
    assert "fragments" not in optimizer.state[model.middle.weight]
    stem = model.stem.requires_grad_(False).weight.clone()
    train(model, optimizer, steps=[1])
    assert are_equal([model.middle.weight, model.stem.weight], [before, stem])
    model.middle.requires_grad_(True)
    optimizer.add_param_group({"params": extra})
    train(model, optimizer, steps=[2])
    assert not torch.equal(model.middle.weight, before)
    assert extra.tolist() == pytest.approx([1 - 0.05 * 0.1] * 3)


def test_weights_loaded_before_the_first_step_count(one_rank):
    model = Branches(seed=1)
    optimizer = sharded(model)
    assert optimizer.state_dict()["state"][0]["param"] == 1
    model.load_state_dict(Branches().state_dict())
    assert_all_close(train(model, optimizer), one_process(mean_loss(1)))


def test_only_the_newest_live_optimizer_takes_gradients(one_rank):
    model = Branches()
    old, new = sharded(model), sharded(model)
    loss_of(model, 0, 0).backward()
    assert (old.grad_norm().item(), new.grad_norm().item() > 0) == (0, True)
    del old, new
    gc.collect()
    loss_of(model, 0, 0).backward()
    assert model.gain.grad is not None


def test_layouts_of_every_kind_are_stepped_and_saved_by_index(one_rank, device):
    values, slope = torch.randn(2, 2, 3, 4, 5, device=device)
    tensors = [
        values.clone(),
        values.contiguous(memory_format=torch.channels_last),
        values.repeat_interleave(2, 3)[..., ::2],
    ]
    params = [tensor.requires_grad_() for tensor in (*tensors, values[:0].clone())]
    optimizer = DistributedFusedAdam(params, **RULE)
    sum((p * slope).sum() for p in params[:3]).backward()
    optimizer.step()
    optimizer.load_state_dict(saved := optimizer.state_dict())
    optimizer.step()
    for index in (1, 2):
        torch.testing.assert_close(params[index], params[0])
        assert_close(saved["state"][index]["exp_avg"], 0.2 * slope.double())


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scaled_states_keep_values_of_any_size(one_rank, device, dtype, size):
    p = nn.Parameter(torch.randn(40, device=device))
    options = {"dtype": dtype, "grad_sync_dtype": torch.float32, "with_scaled_states": True}
    optimizer = DistributedFusedAdam([p], **RULE, **options)
    p.grad = grad = (torch.rand(40, device=device) + 1) * size
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert_close(optimizer.state_dict()["state"][0]["exp_avg_sq"], 0.05 * grad.double() ** 2, 2, dtype)


def test_masters_load_as_remainders_even_where_they_tie(one_rank, device):
    p = nn.Parameter(torch.ones(2, dtype=torch.bfloat16, device=device))
    saved = DistributedFusedAdam([p], lr=0.0).state_dict()
    saved["state"][0]["param"] = masters = torch.tensor([1 + 2**-8, 1 + 2**-10])
    optimizer = DistributedFusedAdam([p], **REMAINDERS)
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert torch.equal(optimizer.state_dict()["state"][0]["param"], masters)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: None, "format 1"),
        (lambda saved: {"gathered_states": [b""]}, "format 1"),
        (lambda saved: {**saved, "format": 3}, "format 3"),
        (lambda saved: {**saved, "state": {}}, "not a checkpoint"),
        (lambda saved: {**saved, "state": {**saved["state"], 8: saved["state"][1]}}, "parameter 8 has shape"),
        (lambda saved: {**saved, "state": {"step": 1}}, "lacks 'param' for parameter 0"),
        (lambda saved: {**saved, "param_groups": saved["param_groups"][:1]}, "groups have sizes"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(one_rank, change, message):
    model = Branches()
    optimizer = sharded(model)
    early = optimizer.state_dict(state_dict_format=1, gather_on_root=False)
    train(model, optimizer, steps=[0])
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(change(early))
    torch.testing.assert_close(optimizer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_adam_continues_from_its_checkpoint(one_rank, dtype):
    model = Branches().to(dtype)
    train(model, optimizer := sharded(model), steps=range(2))
    params = list(copy.deepcopy(model).parameters())
    plain = optimizers.FusedAdam([{"params": params[:4]}, {"params": params[4:]}], master_weights=True)
    plain.load_state_dict(optimizer.state_dict())
    optimizer.zero_grad()
    for p in (*params, *model.parameters()):
        p.grad = torch.ones_like(p)
    optimizer.step()
    plain.step()
    masters = [master for group in plain.param_groups_master for master in group["params"]]
    torch.testing.assert_close(masters, [optimizer.state_dict()["state"][i]["param"] for i in range(len(params))])


def test_the_first_checkpoint_format_resumes(one_rank):
    saved, model = torch.load(ROOT / "tests/data/sharded_optimizers-1.pt", weights_only=True)["adam"], Branches()
    optimizer = sharded(model, lr=1.0)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert saved["optimizer"]["format"] == 2
    assert_all_close(train(model, optimizer, steps=range(3, STEPS)), one_process(mean_loss(1)))


@pytest.mark.parametrize(
    "use",
    [
        fp16_utils.FP16_Optimizer,
        optimizers.FP16_Optimizer,
        lambda optimizer: amp.init().scale_loss(torch.ones(()), optimizer),
    ],
)
def test_what_works_on_grad_refuses_it(one_rank, use):
    model = Branches().half()
    optimizer = sharded(model)
    with pytest.raises(RuntimeError, match="cannot take DistributedFusedAdam"):
        use(optimizer)
    assert set(optimizer.parameters()) == set(model.parameters())


def test_larc_warns_that_it_cannot_see_the_reduced_gradients(one_rank):
    with pytest.warns(UserWarning, match="DistributedFusedAdam leaves nothing"):
        LARC(sharded(Branches()))


def test_misuse_is_named(one_rank):
    model = Branches()
    with pytest.raises(RuntimeError, match="GradScaler"):
        amp.initialize(model, sharded(model), opt_level="O2")
    with pytest.raises(ValueError, match=r"parameter 0 of group 0 is a Parameter of torch\.float64"):
        sharded(Branches().double())
    with pytest.raises(RuntimeError, match="contiguous_grad_buffer=True"):
        sharded(model).grad_buffer_view(model.gain)
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(sharded(model))


class LikeNemos(DistributedFusedAdam):
    """Overrides and touches the private names that NeMo's subclass does."""

    def _broadcast_params(self):
        pass

    def _make_post_backward_hook(self, param, param_group_id, param_id):
        def hook(*_):
            with self._lock:
                if "fragments" not in self.state[param]:
                    self._init_param_state(param, param_group_id, param_id, param_sync_dtype=None)
                if self.greedy_grad_copy and param.dim():
                    self._grad_copy(param)
                    self._try_start_bucket_grad_sync(params=[param], ignore_last_bucket=False)

        return hook

    def grad_norm(self, parameters=None, norm_type=2.0, force=False):
        if force or self._grad_norm is None:
            squared = self._local_grad_norm(parameters=parameters, norm_type=norm_type)
            dist.all_reduce(squared)
            self._grad_norm = squared.sqrt()
        return super().grad_norm()


def as_nemo_drives_it(rank):
    model = Branches().to(the_device())
    params = list(model.parameters())
    optimizer = LikeNemos([{"params": params[:4]}, {"params": params[4:], "weight_decay": 0.0}], **RULE)
    optimizer.init_params_bucket([], param_sync_dtype=torch.uint8)
    optimizer.init_params_bucket(model.left.parameters())
    (bucket,) = optimizer.state["buckets"]
    assert [optimizer.parameter(fragment).shape for fragment in bucket.fragments] == [(3, 7), (3,)]
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        assert model.gain.grad is not None
        optimizer._finish_bucket_grad_sync()
        optimizer.clip_grad_norm(0.1)
        optimizer.step()
        optimizer._try_start_bucket_param_sync(params)
    return weights_of(model)


def test_a_subclass_like_nemos():
    for weights in on_ranks(2, as_nemo_drives_it):
        assert_all_close(weights, one_process(mean_loss(2), clip=0.1))
    targets = [torch.zeros(2).half(), torch.zeros(2, dtype=torch.uint8)]
    _multi_tensor_copy([torch.full((2,), 3.0)], targets[:1])
    _multi_tensor_copy([torch.full((2,), 4, dtype=torch.uint8)], targets[1:])
    assert [target.tolist() for target in targets] == [[3, 3], [4, 4]]


def test_a_capturable_step_never_waits_and_obeys_a_new_rate_in_a_graph(one_rank, gpu):
    def step():
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        model, x = Branches().to(gpu), data(0).to(gpu)
        optimizer, scaler = sharded(model, capturable=True), torch.amp.GradScaler()
        step()
        with no_host_sync():
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step()
    for _ in range(3):
        graph.replay()
    assert_all_close(
        weights := weights_of(model), one_process(lambda model, _: model(data(0).double()).square().mean())
    )
    for group in optimizer.param_groups:
        group["lr"].zero_()
    graph.replay()
    assert are_equal(weights_of(model), weights)
    del graph


def run_out_of_memory(_):
    raise MemoryError


def norms_with_a_retry(rank, failing, options):
    """The gradient's norm at each of four equal steps, of which the third first fails on some ranks; and the errors."""
    model, x, norms, errors = nn.Sequential(*(nn.Linear(32, 32) for _ in range(5))), torch.ones(1, 32), [], []
    model, x = model.to(the_device()), x.to(the_device())
    optimizer = DistributedFusedAdam(model.parameters(), lr=0.0, bucket_cap_mb=0.001, **options)
    for step in range(4):
        optimizer.zero_grad()
        if step == 2 and rank in failing:
            (hidden := model[: failing[rank]](x * 100)).register_hook(run_out_of_memory)
            with pytest.raises(MemoryError):
                model[failing[rank] :](hidden).sum().backward()
            optimizer.zero_grad()
        try:
            model(x).sum().backward()
        except RuntimeError as error:
            errors.append(str(error))
            model(x).sum().backward()
        norms.append(optimizer.grad_norm().item())
        optimizer.step()
    return norms, errors


@pytest.mark.parametrize(
    ("failing", "options", "is_told"),
    [
        ({1: 1}, {}, True),
        ({0: 1, 1: 1}, {}, False),
        ({1: 1}, {"contiguous_grad_buffer": True}, False),
        ({1: 1}, {"overlap_grad_sync": False}, False),
    ],
)
def test_no_gradient_of_a_failed_backward_survives_zero_grad(failing, options, is_told):
    for norms, errors in on_ranks(2, norms_with_a_retry, failing, options):
        assert norms == pytest.approx(norms[:1] * 4)
        assert ["a backward pass failed on some ranks" in error for error in errors] == [True] * is_told
