"""What every optimizer does besides arithmetic: checkpoints, copies, bad input, scalers and graphs."""

import copy
import io
import pickle

import pytest
import torch

from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam, FusedLAMB, FusedMixedPrecisionLamb, FusedNovoGrad, FusedSGD
from support import assert_close, no_host_sync
from support.optimizers import OPTIMIZERS, are_equal, copies, fill_grads, make_params

every_optimizer = pytest.mark.parametrize("declaration", OPTIMIZERS.values(), ids=list(OPTIMIZERS))
on_device = pytest.mark.parametrize("name", ["adam-capturable", "lamb-mixed"])


def train(optimizer, seeds):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for seed in seeds:
        fill_grads(params, seed)
        optimizer.step()
    return params


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


@every_optimizer
@pytest.mark.parametrize("steps", [0, 2])
def test_resuming_changes_no_later_step(declaration, steps, device):
    params = make_params(device, torch.float16) + make_params(device)
    optimizer = declaration.make(params)
    train(optimizer, range(steps))
    resumed = declaration.make([p.requires_grad_() for p in copies(params)], lr=9.0)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    optimizer.load_state_dict(optimizer.state_dict())
    assert are_equal(train(optimizer, [5, 6]), train(resumed, [5, 6]))


@every_optimizer
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_go_on_alone(declaration, duplicate, device):
    optimizer = declaration.make(make_params(device, torch.float16))
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    train(optimizer, [0])
    other = duplicate(optimizer)
    assert are_equal(copies(train(optimizer, [1])), train(other, [1]))


@pytest.mark.parametrize("name", ["adamw", "sgd-nesterov", "lamb", "novograd", "adagrad"])
def test_float32_state_is_never_rounded_on_load(name):
    source = OPTIMIZERS[name].make(make_params("cpu"))
    train(source, [0])
    target = OPTIMIZERS[name].make(make_params("cpu", torch.bfloat16))
    target.load_state_dict(source.state_dict())
    for ours, theirs in zip(target.state.values(), source.state.values(), strict=True):
        assert [value.dtype for value in ours.values()] == [torch.float32] * len(theirs)
        assert are_equal(ours.values(), theirs.values())


def test_half_precision_moments_of_old_releases_are_widened():
    optimizer = FusedAdam(make_params("cpu", torch.float16))
    train(optimizer, [0])
    saved = optimizer.state_dict()
    saved["state"] = {key: {name: v.half() for name, v in state.items()} for key, state in saved["state"].items()}
    optimizer.load_state_dict(saved)
    assert {v.dtype for state in optimizer.state.values() for v in state.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (lambda p: torch.optim.AdamW(p, lr=0.1, weight_decay=0.2), FusedAdam),
        (lambda p: torch.optim.AdamW(p, lr=0.1, fused=True), lambda p: FusedAdam(p, capturable=True)),
        (lambda p: torch.optim.Adam(p, lr=0.1, weight_decay=0.2), lambda p: FusedAdam(p, adam_w_mode=False)),
        (lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9), lambda p: FusedSGD(p, lr=1.0)),
    ],
)
def test_continues_from_a_checkpoint_of_torch_optim(theirs, ours, device):
    source = theirs(make_params(device))
    target = ours([p.requires_grad_() for p in copies(train(source, range(3)))])
    target.load_state_dict(source.state_dict())
    for got, want in zip(train(target, [3, 4]), train(source, [3, 4])):
        assert_close(got, want)


def test_state_that_the_caller_filled_in_is_used(device):
    (p,) = make_params(device, shapes=[(3,)])
    optimizer = FusedAdam([p], betas=(0.5, 0.5))
    moment = optimizer.state[p]["exp_avg"] = torch.ones_like(p)
    p.grad = torch.zeros_like(p)
    optimizer.step()
    assert moment.tolist() == [0.5] * 3


@every_optimizer
@pytest.mark.parametrize("fault", ["sparse", "rate", "state"])
def test_bad_input_in_a_later_group_changes_nothing(declaration, fault, device):
    params = make_params(device)
    optimizer = declaration.make([{"params": params[:2]}, {"params": params[2:]}])
    train(optimizer, [0])
    if fault == "sparse":
        params[2].grad = params[2].grad.to_sparse()
    elif fault == "rate":
        optimizer.param_groups[1]["lr"] = -0.1
    else:
        params[2].data = params[2].data[:1]
    before = through_a_file([params, optimizer.state_dict()])
    with pytest.raises(
        (RuntimeError, ValueError), match={"sparse": "sparse", "rate": "lr is", "state": "shape"}[fault]
    ):
        optimizer.step()
    torch.testing.assert_close(through_a_file([params, optimizer.state_dict()]), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["adamw", "adam-capturable", "sgd-nesterov", "lamb", "novograd", "adagrad"])
def test_a_checkpoint_of_other_shapes_changes_nothing(name):
    optimizer = OPTIMIZERS[name].make(make_params("cpu", shapes=[(2,), (3, 4)]))
    other = OPTIMIZERS[name].make(make_params("cpu", shapes=[(2,), (4, 3)]), lr=0.5)
    train(optimizer, [0]), train(other, [1, 2])
    before = through_a_file(optimizer.state_dict())
    with pytest.raises(ValueError, match=r"has shape \(4, 3\) in the checkpoint"):
        optimizer.load_state_dict(other.state_dict())
    torch.testing.assert_close(through_a_file(optimizer.state_dict()), before, rtol=0, atol=0)


def test_checkpoints_of_other_rules_are_refused():
    params = make_params("cpu")
    for other, message in [
        (torch.optim.SGD(params, lr=0.1, momentum=0.9), "another kind of optimizer"),
        (torch.optim.Adam(params, amsgrad=True), "amsgrad"),
        (torch.optim.Adam(params[:1]), "groups have sizes"),
    ]:
        train(other, [0])
        with pytest.raises((ValueError, RuntimeError), match=message):
            FusedAdam(params).load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    "options", [{"lr": -1.0}, {"eps": -1.0}, {"weight_decay": float("nan")}, {"betas": (1.0, 0.9)}]
)
@pytest.mark.parametrize("kind", [FusedAdam, FusedLAMB, FusedNovoGrad])
def test_bad_options(kind, options):
    for arguments, keywords in ((make_params("cpu"), options), ([{"params": make_params("cpu"), **options}], {})):
        with pytest.raises(ValueError, match=next(iter(options))):
            kind(arguments, **keywords)


def test_2019_lists_must_fit_the_groups():
    params = make_params("cpu")
    with pytest.raises(ValueError, match=r"grads has lists of lengths \[2\]"):
        FusedAdam(params).step(grads=copies(params[:2]))


@pytest.mark.parametrize(("attribute", "argument"), [(True, None), (False, None), (True, False), (False, True)])
def test_zero_grad(attribute, argument):
    optimizer = FusedAdam(make_params("cpu"), set_grad_none=attribute)
    p = train(optimizer, [0])[0]
    optimizer.zero_grad() if argument is None else optimizer.zero_grad(set_to_none=argument)
    assert p.grad is None if (attribute if argument is None else argument) else p.grad.count_nonzero() == 0


def test_hooks_and_the_profiler_see_each_step():
    optimizer, seen = FusedAdam(make_params("cpu")), []
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        with register(lambda *_: seen.append("hook")):
            train(optimizer, [0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(optimizer, [0])
    assert seen == ["hook"] * 2
    assert "Optimizer.step#FusedAdam.step" in [event.name for event in profile.events()]


def test_a_step_between_forward_and_backward_is_caught(device):
    (p,) = make_params(device, shapes=[(3,)])
    loss = p.square().sum()
    train(FusedAdam([p]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_device
def test_a_rate_assigned_as_a_number_becomes_a_tensor_and_leaves_the_last_one_alone(name, device):
    optimizer = OPTIMIZERS[name].make(make_params(device))
    group = optimizer.param_groups[0]
    aside, before, group["lr"] = group["lr"], copies(group["params"]), 0.0
    assert are_equal(train(optimizer, [0]), before)
    assert (group["lr"].device, group["lr"].item(), aside.item()) == (device, 0, pytest.approx(0.05))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@on_device
@pytest.mark.parametrize("how", ["scaler", "unscaled first", "attributes"])
def test_gradients_are_unscaled_exactly_once(name, how, device):
    params = make_params(device)
    plain = OPTIMIZERS[name].make([p.requires_grad_() for p in copies(params)])
    optimizer, scaler = OPTIMIZERS[name].make(params), torch.amp.GradScaler(device.type, init_scale=64.0)
    fill_grads(params, 0)
    for p in params:
        p.grad = scaler.scale(p.grad)
    if how == "attributes":
        optimizer.grad_scale, optimizer.found_inf = torch.full((), 64.0, device=device), torch.zeros((), device=device)
        optimizer.step()
    else:
        if how == "unscaled first":
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
    for got, want in zip(params, train(plain, [0])):
        assert_close(got, want)


def test_mixed_precision_lamb_skips_what_is_not_finite(device):
    params = make_params(device)
    optimizer, before = FusedMixedPrecisionLamb(params, step=4), copies(params)
    fill_grads(params)
    params[1].grad[0] = float("nan")
    optimizer.step()
    assert are_equal(params, before)
    assert optimizer.param_groups[0]["step"].tolist() == [4]


def test_a_compiled_step_equals_the_eager_one(device):
    torch.compiler.reset()
    eager = FusedAdam(make_params(device))
    params = [p.requires_grad_() for p in copies(eager.param_groups[0]["params"])]
    optimizer = FusedAdam(params)

    @torch.compile(backend="aot_eager")
    def step():
        clip_grad_norm_(params, 1e9)
        optimizer.step()

    for seed in range(2):
        fill_grads(params, seed)
        step()
    assert are_equal(params, train(eager, range(2)))


@pytest.mark.parametrize(("name", "count"), [("adamw", 1), ("sgd-nesterov", 1), ("novograd", 3), ("lamb", 5)])
def test_launches_do_not_grow_with_the_list(name, count, kernel_device, launches):
    optimizer = OPTIMIZERS[name].make(make_params(kernel_device, shapes=[(4,)] * 12))
    train(optimizer, [0])
    launches.clear()
    train(optimizer, [1])
    assert len(launches) == count


@every_optimizer
def test_no_step_waits_compiles_again_or_allocates_a_model(declaration, gpu, monkeypatch):
    from apex._kernels.launch.launcher import Launcher

    params = make_params(gpu, shapes=[(2**22,), (5, 3)])
    optimizer = declaration.make(params)
    fill_grads(params)
    with no_host_sync():
        optimizer.step(), optimizer.step()
        monkeypatch.delattr(Launcher, "launch_through_triton")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for rate in (1, 0.5, 16.0, 0):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < params[0].nbytes / 20


@on_device
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_cuda_graph_obeys_changes_to_the_rate(name, backend, gpu, monkeypatch):
    monkeypatch.setenv("APEX_BACKEND", backend)
    params = make_params(gpu, torch.float16) + make_params(gpu)
    graphed, eager = (OPTIMIZERS[name].make(p) for p in (params, [p.requires_grad_() for p in copies(params)]))
    train(graphed, [0]), train(eager, [0])
    sources, graph = copies(p.grad for p in params), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for p, source in zip(params, sources):
            p.grad = source.clone()  # at addresses that no table has held
        graphed.step()
    for rate in (0.1, 0.0, 0.3):
        for optimizer in (graphed, eager):
            optimizer.param_groups[0]["lr"].fill_(rate)
        graph.replay()
        assert are_equal(train(eager, [0]), params)


def test_a_step_count_on_the_host_cannot_be_captured(gpu):
    optimizer = FusedAdam(make_params(gpu))
    train(optimizer, [0])
    with pytest.raises(RuntimeError, match="capturable=True"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


@pytest.mark.huge
def test_one_tensor_of_over_two_billion_elements(gpu):
    p = torch.ones(2_360_000_001, device=gpu, dtype=torch.bfloat16, requires_grad=True)
    p.grad = torch.ones_like(p)
    assert_close(clip_grad_norm_(p, 1e9), torch.tensor(p.numel() ** 0.5))
    FusedAdam([p], lr=0.25).step()
    assert [extreme.item() for extreme in p.detach().aminmax()] == [0.75, 0.75]
    FusedLAMB([p], lr=0.5, max_grad_norm=0).step()
    assert [extreme.item() for extreme in p.detach().aminmax()] == [0.375, 0.375]
