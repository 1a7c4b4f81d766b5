"""Every optimizer against its formula, on tensors of any size, layout and dtype."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex.optimizers import FusedAdam, FusedLAMB, FusedMixedPrecisionLamb
from support import assert_close
from support.optimizers import (
    LAYOUTS,
    OPTIMIZERS,
    Reference,
    are_equal,
    canaries_are_alive,
    copies,
    fill_grads,
    laid_out,
    make_params,
)

every_optimizer = pytest.mark.parametrize("declaration", OPTIMIZERS.values(), ids=list(OPTIMIZERS))

tensors = st.tuples(
    st.sampled_from([(), (0,), (3, 0), (1,), (8,), (7, 5), (1, 9), (2, 3, 2, 4), (4099,)]),
    st.sampled_from([torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64]),
    st.sampled_from(LAYOUTS),
    st.sampled_from(LAYOUTS),
    st.sampled_from([(True, True), (True, True), (False, True), (True, False), (False, False)]),
)


def follow(declaration, optimizer, params, steps, between=lambda: None):
    reference = Reference(declaration, params)
    for _ in range(steps):
        fill_grads(params)
        reference.step()
        optimizer.step()
        between()
    for p, want in zip(params, reference.values):
        assert_close(p, want)


@every_optimizer
@settings(max_examples=8)
@given(specs=st.lists(tensors, min_size=1, max_size=5))
def test_any_list_of_tensors(declaration, device, specs):
    torch.manual_seed(len(specs))
    params = [laid_out(torch.randn(s[0]).to(device, s[1]), s[2]).requires_grad_() for s in specs]
    optimizer, reference = declaration.make(params), Reference(declaration, params)
    for step in range(2):
        for p, (*_, layout, active) in zip(params, specs):
            p.grad = laid_out(torch.randn_like(p) + 0.5, layout) if active[step] else None
        grads = [p.grad for p in params if p.grad is not None]
        before = copies(grads)
        reference.step()
        optimizer.step()
        assert are_equal(grads, before)
    for p, want, spec in zip(params, reference.values, specs):
        # Rounded are the weight at each step and the state between them. Rates and norms on the device are float32.
        assert_close(p, want, roundings=3, dtype=torch.float32 if p.dtype == torch.float64 else None)
        assert canaries_are_alive(p)
        assert any(spec[-1]) or p not in optimizer.state


@every_optimizer
@pytest.mark.parametrize("what", ["data", "same address", "state", "params"])
def test_tensors_replaced_between_steps(declaration, what, device):
    params = make_params(device, shapes=[(6, 6), (6, 6), (0, 0)])
    optimizer, abandoned = declaration.make(params), []

    def replace():
        for i, p in enumerate(params):
            if what == "data":
                abandoned.append((p.data, p.data.clone()))
                p.data = p.data.clone()
            elif what == "same address":
                values = p.data.clone()
                p.data = p.data.t().copy_(values)
            elif what == "state":
                for name, value in optimizer.state[p].items():
                    if name != "step":
                        abandoned.append((value, value.clone()))
                        optimizer.state[p][name] = value.t().contiguous().t()
            else:
                params[i] = optimizer.param_groups[0]["params"][i] = p.detach().clone().requires_grad_()
                optimizer.state[params[i]] = optimizer.state.pop(p, {})

    follow(declaration, optimizer, params, 3, replace)
    if what == "data":
        assert all(torch.equal(*pair) for pair in abandoned)


@pytest.mark.parametrize("name", ["adamw", "adam-2019", "sgd-nesterov", "lamb-contrib", "adagrad"])
def test_float64_is_computed_in_float64(name, device):
    params = make_params(device, torch.float64)
    follow(OPTIMIZERS[name], OPTIMIZERS[name].make(params), params, 2)


@every_optimizer
def test_channels_last_among_contiguous_weights(declaration, device):
    params = make_params(device, shapes=[(4, 3, 2, 2), (4, 3, 2, 2, 2), (5,)])
    for p, layout in zip(params, (torch.channels_last, torch.channels_last_3d)):
        p.data = p.data.contiguous(memory_format=layout)
    optimizer = declaration.make(params)
    follow(declaration, optimizer, params, 2)
    state = [value for name, value in optimizer.state.get(params[0], {}).items() if name != "step"]
    assert all(value.stride() == params[0].stride() for value in state)


@every_optimizer
def test_empty_and_added_groups(declaration, device):
    params = make_params(device)
    optimizer = declaration.make([{"params": [], "name": "nothing"}])
    optimizer.step()
    optimizer.add_param_group({"params": params})
    follow(declaration, optimizer, params, 2)


@every_optimizer
def test_results_repeat_bit_for_bit(declaration, device):
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        params = make_params(device, shapes=[(3_000_000 if device.type == "cuda" else 9000,), (9,)])
        fill_grads(params)
        declaration.make(params).step()
        results.append(params)
    assert are_equal(*results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: FusedAdam([p], lr=1e-4, master_weights=True),
        lambda p: FusedMixedPrecisionLamb([p], lr=1e-4, weight_decay=0, reduced_precision_dtype=p.dtype),
    ],
)
def test_masters_add_up_updates_below_one_step(make, dtype, device):
    p = torch.ones(3, device=device, dtype=dtype, requires_grad=True)
    optimizer = make(p)
    for _ in range(40):
        p.grad = torch.full_like(p, 0.25)
        optimizer.step()
    assert_close(optimizer.state_dict()["state"][0]["master_param"], torch.full((3,), 0.996))
    assert (p < 1).all()


def test_masters_follow_weights_that_are_loaded_later(device):
    model = torch.nn.Linear(3, 3, bias=False).to(device, torch.float16)
    optimizer = FusedAdam(model.parameters(), lr=0.25, master_weights=True)
    model.load_state_dict({"weight": torch.full((3, 3), 5.0)})
    model.weight.grad = torch.ones_like(model.weight)
    optimizer.step()
    assert_close(model.weight, torch.full((3, 3), 4.75))


def test_lamb_uses_moments_before_they_underflow_float16(device):
    p = torch.ones(8, device=device, dtype=torch.float16, requires_grad=True)
    p.grad = torch.full_like(p, 1e-3)
    FusedLAMB([p], lr=0.25, weight_decay=0, eps=1e-12).step()
    assert_close(p, torch.full((8,), 0.75))


@pytest.mark.parametrize("step", [1, 2, 200, 251, 5000, 10**7])
def test_bias_correction_keeps_its_digits(step, device):
    p = torch.zeros(1, device=device, requires_grad=True)
    p.grad = torch.ones_like(p)
    optimizer = FusedAdam([p], lr=1.0, eps=0.0)
    optimizer.param_groups[0]["step"] = step - 1
    optimizer.step()
    want = -(0.1 / (1 - 0.9**step)) / (0.001 / (1 - 0.999**step)) ** 0.5
    assert_close(p, torch.tensor([want], dtype=torch.float64))


def test_a_gradient_of_another_dtype(device):
    p = torch.ones(4, device=device, dtype=torch.bfloat16, requires_grad=True)
    p.grad = torch.zeros_like(p)
    p.grad.data = torch.ones(4, device=device)
    FusedAdam([p], lr=0.5, eps=0.0).step()
    assert_close(p, torch.full((4,), 0.5))
