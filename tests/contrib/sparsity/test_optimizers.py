import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from apex import amp, fp16_utils, optimizers
from apex.contrib import optimizers as contrib
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.optimizers.distributed_fused_adam_v2 import DistributedFusedAdamV2
from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB
from apex.contrib.sparsity import ASP
from apex.contrib.sparsity.permutation_lib import Permutation
from apex.parallel.LARC import LARC
from support import assert_close, no_host_sync
from support.amp import backward
from support.ranks import is_on_nccl, on_ranks, the_device
from support.sparsity import is_two_of_four, mask_of, mlp, register

PLAIN = {
    "SGD": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.1),
    "Adafactor": lambda p: torch.optim.Adafactor(p),
    "fused AdamW": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
    "FusedAdam": lambda p: optimizers.FusedAdam(p, 0.01),
    "FusedLAMB": lambda p: optimizers.FusedLAMB(p, 0.01),
    "LARC": lambda p: LARC(optimizers.FusedSGD(p, 0.05, momentum=0.9)),
}


def under_amp(model, optimizer):
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=64.0, verbosity=0)
    return optimizer


def wrapped_by(wrapper):
    return lambda model, optimizer: wrapper(optimizer, dynamic_loss_scale=True, dynamic_loss_args={"init_scale": 64.0})


WITH_MASTERS = {
    "O2, torch": (PLAIN["SGD"], under_amp),
    "O2, fused": (PLAIN["FusedAdam"], under_amp),
    "FP16_Optimizer": (PLAIN["FusedAdam"], wrapped_by(fp16_utils.FP16_Optimizer)),
    "flat": (lambda p: contrib.FusedAdam(p, 0.01), wrapped_by(optimizers.FP16_Optimizer)),
    "contrib": (lambda p: contrib.FusedAdam(p, 0.01), wrapped_by(contrib.FP16_Optimizer)),
    "own": (lambda p: optimizers.FusedAdam(p, 0.01, capturable=True, master_weights=True), lambda model, o: o),
}


def output(model):
    weight = model[0].weight
    return model(torch.linspace(-1, 2, 30, device=weight.device).view(5, 6).sin().to(weight.dtype))


def find_gradients(model, optimizer, factor=1.0):
    optimizer.zero_grad()
    loss = (output(model).float() - 1).square().mean() * factor
    if hasattr(optimizer, "_amp_stash"):
        backward(loss, optimizer)
    else:
        getattr(optimizer, "backward", torch.Tensor.backward)(loss)
    return loss


def train(model, optimizer, steps, factor=1.0):
    for _ in range(steps):
        find_gradients(model, optimizer, factor)
        optimizer.step()


def mastered(name, device, hook_first=False, **options):
    make, wrap = WITH_MASTERS[name]
    model = mlp(device) if wrap is under_amp else mlp(device).half()
    optimizer = make(model.parameters())
    register(model, optimizer if hook_first else None, **options)
    optimizer = wrap(model, optimizer)
    if not hook_first:
        ASP.init_optimizer_for_pruning(optimizer)
    return model, optimizer


@pytest.mark.parametrize("name", PLAIN)
def test_masks_hold_against_old_momentum(name, device):
    model = mlp(device)
    register(model, optimizer := PLAIN[name](model.parameters()), allow_permutation=False)
    train(model, optimizer, 1)
    ASP.compute_sparse_masks()
    before = model[2].weight.clone()
    train(model, optimizer, 2)
    assert torch.equal(model[2].weight != before, mask_of(model[2]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("hook_first", [False, True])
@pytest.mark.parametrize("name", WITH_MASTERS)
def test_masks_hold_in_a_copy(name, hook_first, duplicate):
    model, optimizer = mastered(name, "cpu", hook_first, allow_permutation=False)
    ASP.compute_sparse_masks()
    model, optimizer = duplicate((model, optimizer))
    before = model[2].weight.clone()
    train(model, optimizer, 2)
    assert torch.equal(model[2].weight != before, mask_of(model[2]))


@pytest.mark.parametrize("hook_first", [False, True])
@pytest.mark.parametrize("name", WITH_MASTERS)
def test_masks_hold_in_masters_and_through_skipped_steps(name, hook_first, device):
    model, optimizer = mastered(name, device, hook_first, allow_recompute_mask=True, allow_permutation=False)
    train(model, optimizer, 1)
    dense = model[2].weight.clone()
    ASP.compute_sparse_masks()
    for factor in (1.0, 1.0 if name == "own" else float("inf"), 1.0):
        train(model, optimizer, 1, factor)
        assert torch.equal(model[2].weight != 0, mask_of(model[2]))
        assert model[2].weight.isfinite().all()
    assert torch.equal(ASP._step.view.masters()[model[2].weight].half(), model[2].weight)
    ASP.restore_pruned_weights()
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    train(model, optimizer, 1)
    pruned = dense.abs().view(-1, 4).argsort(dim=1, descending=True, stable=True)[:, 2:]
    assert torch.equal(model[2].weight.view(-1, 4).gather(1, pruned), dense.view(-1, 4).gather(1, pruned))


def after_permuting_mid_step(model, optimizer, permutes):
    train(model, optimizer, 2)
    find_gradients(model, optimizer)
    if permutes:
        assert Permutation.permute_model(model)
        assert Permutation.get_permutation_stats()[0] == ["2"]
    optimizer.step()
    train(model, optimizer, 1)
    ASP.reset()
    return output(model)


@pytest.mark.parametrize("name", PLAIN)
def test_state_and_gradients_follow_a_permutation(name):
    results = []
    for permutes in (False, True):
        model = mlp()
        register(model, optimizer := PLAIN[name](model.parameters()))
        results.append(after_permuting_mid_step(model, optimizer, permutes))
    assert_close(*results, roundings=4)


@pytest.mark.parametrize("name", WITH_MASTERS)
def test_masters_follow_a_permutation(name):
    assert_close(
        *(after_permuting_mid_step(*mastered(name, "cpu"), permutes) for permutes in (False, True)), roundings=4
    )


@pytest.mark.parametrize("steps", [0, 1])
def test_state_that_missed_a_permutation_warns(steps, recwarn):
    register(model := mlp())
    train(model, optimizer := torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1), steps)
    ASP.compute_sparse_masks()
    ASP.init_optimizer_for_pruning(optimizer)
    assert sum("belongs to other channels" in str(warning.message) for warning in recwarn) == steps


def test_a_closures_gradients_are_masked_and_state_of_unknown_layout_stops_permutation():
    model = mlp()
    register(model, optimizer := torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3))
    seen = []

    def closure():
        seen.append(is_two_of_four(model[2].weight))
        return find_gradients(model, optimizer)

    optimizer.step(closure)
    with pytest.warns(UserWarning, match="not laid out like the weights"):
        ASP.compute_sparse_masks()
    seen.clear()
    optimizer.step(closure=closure)
    assert seen == [True] * 3
    assert torch.equal(model[2].weight.grad != 0, mask_of(model[2]))


@pytest.mark.parametrize("is_early", [False, True])
def test_schedulers_and_grad_scaler(is_early):
    model = mlp()
    optimizer, scaler = PLAIN["FusedAdam"](model.parameters()), torch.amp.GradScaler("cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1) if is_early else None
        ASP.prune_trained_model(model, optimizer)
        scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1)
        scaler.scale(output(model).sum()).backward()
        scaler.step(optimizer)
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.001)
    assert is_two_of_four(model[2].weight)


def test_any_object_with_a_step_and_sparse_gradients():
    class Descent:
        def step(self, rate):
            model.weight.data -= rate * model.weight.grad.to_dense() + 1
            return rate

    model = nn.Embedding(8, 16, sparse=True)
    register(model, optimizer := Descent(), custom_layer_dict={nn.Embedding: ["weight"]})
    ASP.compute_sparse_masks()
    model(torch.arange(8)).sum().backward()
    assert optimizer.step(0.5) == 0.5
    assert is_two_of_four(model.weight)
    assert torch.equal(model.weight.grad.to_dense().bool(), mask_of(model))


def test_an_optimizer_of_other_tensors_warns():
    with pytest.warns(UserWarning, match="none of the pruned weights"):
        register(mlp(), torch.optim.SGD(mlp().parameters()))


def test_masking_does_not_wait_for_the_gpu(gpu):
    model, optimizer = mastered("O2, fused", gpu)
    ASP.compute_sparse_masks()
    train(model, optimizer, 2)
    find_gradients(model, optimizer)
    with no_host_sync():
        optimizer.step()
    assert is_two_of_four(model[2].weight)


SHARDED = {
    "Adam": (lambda p: DistributedFusedAdam(p, lr=0.01), PLAIN["FusedAdam"]),
    "overlapping": (lambda p: DistributedFusedAdam(p, lr=0.01, overlap_param_sync=True), PLAIN["FusedAdam"]),
    "V2": (lambda p: DistributedFusedAdamV2(p, lr=0.01), lambda p: contrib.FusedAdam(p, 0.01)),
    "LAMB": (
        lambda p: DistributedFusedLAMB(p, lr=0.01),
        lambda p: optimizers.FusedLAMB(p, 0.01, eps=1e-8, weight_decay=0.0, max_grad_norm=1e9),
    ),
}


def sharded_and_whole(rank, name, hooks_late):
    results = []
    for make in SHARDED[name]:
        model = mlp(the_device())
        optimizer = make(model.parameters())
        register(model, None if hooks_late else optimizer, allow_recompute_mask=True)
        train(model, optimizer, 2)
        ASP.compute_sparse_masks()
        if hooks_late:
            ASP.init_optimizer_for_pruning(optimizer)
        assert Permutation.get_permutation_stats()[0] == ["2"]
        train(model, optimizer, 2)
        assert is_two_of_four(model[2].weight)
        results.append(output(model).detach())
        ASP.restore_pruned_weights()
        train(model, optimizer, 1)
        results.append(output(model).detach())
        ASP.reset()
    return results


@pytest.mark.parametrize(("name", "hooks_late"), [*((name, False) for name in SHARDED), ("Adam", True)])
def test_a_sharded_optimizer_trains_like_a_whole_one(name, hooks_late):
    for results in on_ranks(2, sharded_and_whole, name, hooks_late):
        assert_close(torch.stack(results[:2]), torch.stack(results[2:]), roundings=4)


@pytest.mark.parametrize("name", SHARDED)
def test_a_sharded_optimizer_on_each_path(name, device, one_rank):
    model = mlp(device)
    register(model, optimizer := SHARDED[name][0](model.parameters()))
    train(model, optimizer, 1)
    ASP.compute_sparse_masks()
    train(model, optimizer, 1)
    assert torch.equal(model[2].weight != 0, mask_of(model[2]))


def pruned_weight(rank):
    model = mlp(the_device())
    ASP.prune_trained_model(model, torch.optim.SGD(model.parameters(), 0.1))
    return model[2].weight.detach()


def test_pruning_in_a_group_with_no_named_backend():
    if torch.cuda.is_available() and not is_on_nccl():
        pytest.skip("that group would want a GPU for each rank")
    first, second = on_ranks(2, pruned_weight, backend=None)
    assert is_two_of_four(first) and torch.equal(first, second)


def under_fsdp(rank):
    results = []
    for is_sharded in (False, True):
        model = mlp(the_device())
        if is_sharded:
            fully_shard(model, mesh=init_device_mesh(the_device().type, (2,)))
        optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-20)  # on gloo, PyTorch 2.8 does not average
        register(model, optimizer, allow_permutation=is_sharded, allow_recompute_mask=True)
        for _ in range(2):
            ASP.compute_sparse_masks()
            train(model, optimizer, 2)
        ASP.reset()
        results.append(output(model).detach())
    return results


def test_fsdp_prunes_like_one_process_that_does_not_permute():
    for results in on_ranks(2, under_fsdp):
        assert_close(*results)
