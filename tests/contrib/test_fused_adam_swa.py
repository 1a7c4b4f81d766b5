"""`python tests/contrib/test_fused_adam_swa.py VERSION` writes `data/fused_adam_swa-VERSION.pt`. Never rewrite one."""

import copy
import sys

import pytest
import torch

from apex.contrib.openfold_triton.fused_adam_swa import AdamMathType, FusedAdamSWA
from support import ROOT, assert_close, no_host_sync

DATA = ROOT / "tests" / "data"
OPTIONS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}


def make_lists(device="cpu"):
    """Masters, copies and averages. The last copy is its own master."""
    masters = [torch.linspace(-1, 2, 15).view(shape).to(device) for shape in ((3, 5), (15,), (5, 3))]
    copies = [masters[0].bfloat16(), masters[1].clone(), masters[2]]
    return (
        masters,
        [c.requires_grad_() for c in copies],
        [torch.full_like(p, torch.nan).requires_grad_() for p in masters],
    )


def give_gradients(params, step):
    for index, p in enumerate(params):
        p.grad = (torch.arange(15.0) * (step + index + 1) % 7 - 3).view(p.shape).to(p.device, p.dtype)


def train(optimizer, steps):
    """Returns the three lists, as one."""
    groups = optimizer.param_groups + optimizer.compute_param_groups + optimizer.swa_param_groups
    for step in steps:
        give_gradients(groups[1]["params"], step)
        optimizer.step()
    return [p.detach().clone() for group in groups for p in group["params"]]


def resumed(tensors, state):
    optimizer = FusedAdamSWA(tensors[:3], tensors[3:6], tensors[6:], 0.75)
    optimizer.load_state_dict(state)
    return optimizer


@pytest.mark.parametrize("mode", list(AdamMathType))
@pytest.mark.parametrize("corrects", [True, False])
def test_steps_follow_the_formula(device, mode, corrects):
    masters, copies, averages = make_lists(device)
    optimizer = FusedAdamSWA(masters, copies, averages, 0.75, bias_correction=corrects, adam_math_mode=mode, **OPTIONS)
    exact = [dict.fromkeys("mva", 0) | {"p": p.detach().double().cpu()} for p in masters]
    for step, scale in enumerate([None, 0.5, torch.tensor(0.25, device=device), None], 1):
        give_gradients(copies, step)
        if step == 2:
            copies[0].grad, masters[0].grad = None, torch.ones_like(masters[0])
        before = [None if c.grad is None else c.grad.clone() for c in copies]
        assert optimizer.step(lambda: "loss", scale) == "loss"
        for e, grad, master, compute, average in zip(exact, before, masters, copies, averages):
            if grad is not None:
                decay, is_decoupled = 0.2 * e["p"], mode == AdamMathType.ApexAdamW
                g = grad.double().cpu() * float(scale or 1) + (0 if is_decoupled else decay)
                e["m"], e["v"] = 0.8 * e["m"] + 0.2 * g, 0.9 * e["v"] + 0.1 * g * g
                m, v = (e[name] / (1 - beta**step * corrects) for name, beta in (("m", 0.8), ("v", 0.9)))
                e["p"] = e["p"] - 0.1 * (m / (v.sqrt() + 1e-3) + (decay if is_decoupled else 0))
                assert torch.equal(compute.grad, grad)
            e["a"] = e["p"] if step == 1 else e["a"] + 0.25 * (e["p"] - e["a"])
            assert_close(master, e["p"])
            assert_close(average, e["a"])
            assert torch.equal(compute, master.to(compute.dtype))
    assert optimizer.param_groups[0]["step"] == optimizer.swa_param_groups[0]["n_averaged"] == 4
    assert [sorted(optimizer.state[p]) for p in masters] == [["exp_avg", "exp_avg_sq"]] * 3


def test_the_update_runs_on_our_kernels(kernel_device, launches):
    optimizer = FusedAdamSWA(*make_lists(kernel_device), 0.75)
    train(optimizer, [0])
    launches.clear()
    train(optimizer, [1])
    assert len(launches) == 2  # one for each dtype of the copies


def test_the_host_never_waits(gpu):
    optimizer, scale = FusedAdamSWA(*make_lists(gpu), 0.75), torch.tensor(0.5, device=gpu)
    train(optimizer, [0])
    optimizer.step(grad_clip_scale=scale)
    with no_host_sync():
        optimizer.step(grad_clip_scale=scale)
    assert optimizer.swa_param_groups[0]["n_averaged"] == 3


@pytest.mark.parametrize("how", ["ours", "after a step", "NVIDIA's", "a copy"])
def test_a_resumed_run_keeps_its_moments_and_averages(device, how):
    optimizer = FusedAdamSWA(*make_lists(device), 0.75, **OPTIONS)
    tensors, state = train(optimizer, range(2)), copy.deepcopy(optimizer.state_dict())
    if how == "NVIDIA's":
        del state["param_groups"][0]["n_averaged"]
    other = copy.deepcopy(optimizer) if how == "a copy" else resumed([t.clone() for t in tensors], state)
    if how == "after a step":
        train(other, [5])
        for group, start in zip(other.param_groups + other.swa_param_groups, (0, 6)):
            torch._foreach_copy_(group["params"], tensors[start : start + 3])
        other.load_state_dict(state)
    assert all(map(torch.equal, train(other, [2, 3]), train(optimizer, [2, 3])))
    assert other.param_groups[0]["step"] == other.swa_param_groups[0]["n_averaged"] == 4


@pytest.mark.parametrize("file", sorted(DATA.glob("fused_adam_swa-*.pt")), ids=lambda file: file.stem)
def test_a_stored_run_goes_on_as_it_did(file):
    stored = torch.load(file, weights_only=True)
    for got, want in zip(train(resumed(stored["tensors"], stored["state"]), [2]), stored["after"], strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("steps", [0, 2])
def test_from_optim_goes_on_as_adam_would(device, kind, steps):
    params = make_lists(device)[0]
    adam = kind(params, **OPTIONS)

    def step_adam(step):
        give_gradients(params, step)
        adam.step()

    for step in range(steps):
        step_adam(step)
    lists = [[p.detach().clone() for p in params] for _ in range(3)]
    optimizer = FusedAdamSWA.from_optim(adam, *lists, 0.75)
    train(optimizer, [steps])
    step_adam(steps)
    for master, average, want in zip(lists[0], lists[2], params):
        assert_close(master, want)
        assert torch.equal(average, master)
    assert optimizer.param_groups[0]["step"] == steps + 1


def test_zero_grad_reaches_the_copies():
    masters, copies, averages = make_lists()
    optimizer = FusedAdamSWA(masters, copies, averages, 0.75, set_grad_none=False)
    give_gradients(copies, 0)
    optimizer.zero_grad()
    assert not any(c.grad.any() for c in copies)
    optimizer.zero_grad(set_to_none=True)
    assert [c.grad for c in copies] == [None] * 3


def test_a_sparse_gradient_changes_nothing():
    masters, copies, averages = make_lists()
    optimizer = FusedAdamSWA(masters, copies, averages, 0.75)
    before = train(optimizer, [0])
    copies[1].grad = copies[1].grad.to_sparse()
    with pytest.raises(RuntimeError, match="parse"):
        optimizer.step()
    assert all(map(torch.equal, train(optimizer, []), before)) and optimizer.param_groups[0]["step"] == 1


def test_averages_that_were_cast_since_stop_a_step_before_it_writes():
    optimizer, untouched = (FusedAdamSWA(*make_lists(), 0.75) for _ in range(2))
    for each in (optimizer, untouched):
        train(each, [0])
    average = optimizer.swa_param_groups[0]["params"][1]
    average.data = average.data.double()
    with pytest.raises(ValueError, match=r"swa_params\[1\] has dtype torch.float64"):
        train(optimizer, [1])
    average.data = average.data.float()
    assert all(map(torch.equal, train(optimizer, [1]), train(untouched, [1])))


def test_bad_arguments():
    masters, copies, averages = lists = make_lists()
    for message, arguments in {
        "not empty": ([], [], [], 0.9),
        "3, 2 and 3 entries": (masters, copies[1:], averages, 0.9),
        r"compute_params\[0\] has shape": (masters, copies[::-1], averages, 0.9),
        r"swa_params\[0\] has dtype torch.bfloat16": (masters, copies, copies, 0.9),
        "swa_decay_rate is 2": (*lists, 2),
    }.items():
        with pytest.raises(ValueError, match=message):
            FusedAdamSWA(*arguments)
    with pytest.raises(ValueError, match="adam_math_mode is 3"):
        FusedAdamSWA(*lists, 0.9, adam_math_mode=3)
    for name in ("amsgrad", "capturable", "master_weights"):
        with pytest.raises(NotImplementedError, match=name):
            FusedAdamSWA(*lists, 0.9, **{name: True})
    with pytest.raises(ValueError, match="has one group"):
        FusedAdamSWA(*lists, 0.9).add_param_group({"params": [torch.ones(1)]})
    with pytest.raises(TypeError, match="adam_optimizer is a SGD"):
        FusedAdamSWA.from_optim(torch.optim.SGD(masters), *lists, 0.9)
    adam = torch.optim.Adam(masters)
    for params in (masters[:1], masters):
        give_gradients(params, 0)
        adam.step()
    with pytest.raises(ValueError, match=r"taken \[1, 2\] steps"):
        FusedAdamSWA.from_optim(adam, *lists, 0.9)


if __name__ == "__main__":
    optimizer = FusedAdamSWA(*make_lists(), 0.75, **OPTIONS)
    stored = {"tensors": train(optimizer, range(2)), "state": copy.deepcopy(optimizer.state_dict())}
    with (DATA / f"fused_adam_swa-{sys.argv[1]}.pt").open("xb") as file:
        torch.save(stored | {"after": train(optimizer, [2])}, file)
