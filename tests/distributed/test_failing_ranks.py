"""A rank that dies, or that was set up differently, stops the others with a message that says so."""

import datetime
import os
import re
import time

import pytest
import torch
import torch.distributed as dist

from apex._runtime.torch_private.groups import timeout_of
from apex.contrib.bottleneck import HaloExchangerSendRecv
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB
from apex.optimizers import FusedMuon
from apex.parallel import DistributedDataParallel, Reducer, SyncBatchNorm, create_syncbn_process_group
from apex.transformer import parallel_state, tensor_parallel
from support.data_parallel import Branches, data, loss_of, weights_of
from support.optimizers import are_equal
from support.ranks import PATIENCE, is_on_nccl, on_ranks, said_by, started_ranks, the_device


def step_of(kind, rank):
    model = Branches().to(the_device())
    if kind == "DDP":
        wrapper = DistributedDataParallel(model)
        return lambda: loss_of(wrapper, rank, 0).backward()
    if kind in ("Adam", "LAMB"):
        optimizer = (DistributedFusedAdam if kind == "Adam" else DistributedFusedLAMB)(model.parameters())
        return lambda: (loss_of(model, rank, 0).backward(), optimizer.step())
    x = data(rank, like=model)
    if kind == "batch norm":
        return lambda: SyncBatchNorm(5, device=x.device)(x)
    if kind == "halos":
        return lambda: HaloExchangerSendRecv([0, 1], rank).left_right_halo_exchange(x, x)
    parallel_state.initialize_model_parallel(2)
    return lambda: tensor_parallel.reduce_from_tensor_model_parallel_region(x)


def losing_a_rank(rank, kind, how):
    step = step_of(kind, rank)
    for number in range(3):
        if (rank, number) == (1, 2):
            os._exit(9) if how == "dies" else time.sleep(PATIENCE)
        step()
        torch.ones(1, device=the_device()).item()  # as a loop that prints its loss


@pytest.mark.parametrize(
    ("kind", "how"),
    [*((kind, "dies") for kind in ("DDP", "Adam", "LAMB", "batch norm", "halos")), ("tensor parallel", "hangs")],
)
def test_the_other_rank_stops_and_names_the_cause(kind, how):
    """NCCL's watchdog ends the process by itself, in its own words."""
    with started_ranks(2, losing_a_rank, kind, how, timeout=40 if is_on_nccl() else 10) as (processes, folder):
        processes[0].join(PATIENCE - 60)
        assert processes[0].exitcode not in (None, 0)
        cause = "remote process exited|collective operation timeout" if is_on_nccl() else "no answer from another rank"
        assert re.search(cause, said_by(0, folder)), said_by(0, folder)


def timeouts(rank):
    parallel_state.initialize_model_parallel(1, 2)
    groups = create_syncbn_process_group(2), parallel_state.get_pipeline_model_parallel_group()
    return [timeout_of(group) == datetime.timedelta(seconds=PATIENCE) for group in groups]


def test_our_groups_have_the_default_groups_timeout():
    assert on_ranks(2, timeouts) == [[True, True]] * 2


def disagreeing(rank):
    def model():
        return Branches().to(the_device())

    def refuses(subject, make, change=lambda optimizer: None, steps_before=0):
        optimizer = make((net := model()).parameters())
        for _ in range(steps_before):
            loss_of(net, rank, 0).backward()
            optimizer.step()
        before = weights_of(net)
        if rank == 2:
            change(optimizer)
        with pytest.raises(RuntimeError, match=f"disagree on {subject}.*rank 2 differs"):
            loss_of(net, rank, 0).backward()
            optimizer.step()
        assert are_equal(weights_of(net), before)

    def freeze(optimizer):
        optimizer.param_groups[0]["params"][1].requires_grad_(False)

    def resume(optimizer):
        saved = optimizer.state_dict()
        optimizer.load_state_dict({**saved, "state": {**saved["state"], "step": 5}})

    is_odd = rank == 2
    for name in ("message_size", "delay_allreduce", "allreduce_always_fp32", "gradient_predivide_factor"):
        with pytest.raises(RuntimeError, match=f"disagree on {name}: rank 2 differs"):
            DistributedDataParallel(model(), **{name: 3} if is_odd else {})
    refuses("the buckets' parameters", lambda p: DistributedFusedAdam(p, bucket_cap_mb=1e-4 if is_odd else 1))
    refuses("the buckets' dtypes", lambda p: DistributedFusedAdam(p, dtype=torch.half if is_odd else torch.bfloat16))
    refuses("average_grad_sync", lambda p: DistributedFusedAdam(p, average_grad_sync=is_odd))
    refuses("the step count", DistributedFusedAdam, resume)
    refuses("which parameters are trained", DistributedFusedAdam, freeze)
    refuses("which parameters are trained", DistributedFusedAdam, freeze, steps_before=2)
    refuses("which parameters are trained", DistributedFusedLAMB, freeze)
    if is_on_nccl():
        dist.group.WORLD.bound_device_id = the_device()  # as `device_id` does
    with pytest.raises(RuntimeError, match="disagree on the tensor size"):
        parallel_state.initialize_model_parallel(3 if is_odd else 1)
    return True


def with_unlike_models(rank):
    def layer(inputs=4, outputs=2, bias=True, dtype=torch.float16, memory_format=torch.contiguous_format):
        made = torch.nn.Conv2d(inputs, outputs, 2, bias=bias, device=the_device(), dtype=dtype)
        torch.nn.init.constant_(made.weight, rank + 1)
        return made.to(memory_format=memory_format)

    unlike = {
        "the number of parameters": {"bias": False},
        "the parameters' shapes": {"inputs": 2, "outputs": 4},
        "the parameters' dtypes": {"dtype": torch.bfloat16},  # of the same width, so its bytes would fit
        "the parameters' memory formats": {"memory_format": torch.channels_last},
    }
    users = DistributedDataParallel, Reducer, lambda model: DistributedFusedLAMB(model.parameters())
    for subject, options in unlike.items():
        for user in users:
            model = layer(**options if rank else {})
            with pytest.raises(RuntimeError, match=f"disagree on {subject}: rank 1 differs"):
                user(model)
            assert (model.weight == rank + 1).all()
    return True


def test_ranks_with_unlike_models_all_raise_before_the_broadcast():
    assert on_ranks(2, with_unlike_models) == [True] * 2


def test_ranks_that_disagree_all_raise_before_a_weight_changes():
    assert on_ranks(3, disagreeing) == [True] * 3


def parting_later(rank, kind):
    params = [torch.zeros(4, 4, device=the_device(), requires_grad=True) for _ in range(2)]
    optimizer = FusedMuon(params, process_group=dist.group.WORLD) if kind == "Muon" else DistributedFusedLAMB(params)
    for _ in range(2):
        optimizer.zero_grad()
        sum(p.sum() for p in params).backward()
        optimizer.step()
        params[rank].requires_grad_(False).sum().item()


@pytest.mark.parametrize("kind", ["Muon", "LAMB"])
def test_optimizers_that_never_wait_notice_ranks_that_part(kind):
    with started_ranks(2, parting_later, kind) as (processes, folder):
        for process in processes:
            process.join(PATIENCE - 60)
        assert all(process.exitcode for process in processes)
        assert "the ranks disagree on which" in said_by(0, folder) + said_by(1, folder)
