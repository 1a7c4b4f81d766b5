import pytest
import torch

from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.optimizers import FusedAdam
from apex.transformer import parallel_state
from apex.transformer.amp import GradScaler
from support import assert_close, no_host_sync
from support.ranks import the_device
from support.transformer import check_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:GradScaler is going to stop")


class UnscalesItself(torch.optim.SGD):
    _custom_amp_unscale_grads = True

    def unscale_grads(self, inv_scale, found_inf, allow_fp16):
        (parameter,) = self.param_groups[0]["params"]
        self.was_asked = True
        return {} if parameter.grad is None else {parameter.device: (~parameter.grad.mul_(inv_scale).isfinite()).any()}


OPTIMIZERS = {
    "plain": lambda parameters: torch.optim.SGD(parameters, 0.5),
    "given attributes": lambda parameters: torch.optim.Adam(parameters, 0.5, eps=1.0, fused=True),
    "given the scaler": lambda parameters: FusedAdam(parameters, 0.5, eps=1.0, capturable=True),
    "unscales itself": lambda parameters: UnscalesItself(parameters, 0.5),
}


def skip_together(rank):
    parallel_state.initialize_model_parallel(1, 2)
    for name, build in OPTIMIZERS.items():
        for unscale_first in (False, True):
            ours, plain = (torch.nn.Parameter(torch.ones(3, device=the_device())) for _ in range(2))
            optimizer, reference, scaler = build([ours]), build([plain]), GradScaler(8.0, growth_interval=2)
            scales = []
            for overflows in (False, True, False, False):
                # No rank calls `scale`, as on all stages but the last.
                ours.grad = torch.full_like(ours, torch.inf if overflows and rank == 0 else scaler.get_scale())
                if unscale_first:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
                scales.append(scaler.get_scale())
                if not (overflows and parallel_state.get_data_parallel_rank() == 0):
                    plain.grad = torch.ones_like(plain)
                    reference.step()
                assert_close(ours, plain)
            assert scales == ([8, 16, 16, 32] if parallel_state.get_data_parallel_rank() else [8, 4, 4, 8]), name
            assert hasattr(optimizer, "was_asked") == (name == "unscales itself")


def a_stage_without_gradients(rank):
    parallel_state.initialize_model_parallel(1, 2)
    parameter, scaler = torch.nn.Parameter(torch.ones(1, device=the_device())), GradScaler(8.0)
    parameter.grad = torch.full_like(parameter, torch.nan) if rank >= 2 else None
    scaler.step(OPTIMIZERS["plain"]([parameter]))
    scaler.update()
    assert (scaler.get_scale(), parameter.item()) == (4, 1)


def a_sharded_optimizer(rank):
    parallel_state.initialize_model_parallel(1, 2)
    parameter, scaler = torch.nn.Parameter(torch.ones(3, device=the_device())), GradScaler(8.0)
    optimizer = DistributedFusedAdam([parameter], 0.5, eps=1.0, process_group=parallel_state.get_data_parallel_group())
    for unscales_itself, overflows, want in ((0, 1, (1, 4)), (0, 0, (0.75, 4)), (1, 1, (0.75, 2)), (1, 0, (0.5, 2))):
        optimizer.zero_grad()
        scaler.scale(parameter.sum() * (torch.inf if overflows and rank == 0 else 1)).backward()
        if unscales_itself:
            optimizer.unscale_grads(grad_scaler=scaler)
        scaler.step(optimizer)
        scaler.update()
        assert (parameter[0].item(), scaler.get_scale()) == pytest.approx(want, rel=1e-5)


def test_a_model_group_skips_and_rescales_together():
    check_on_ranks(4, skip_together, a_stage_without_gradients, a_sharded_optimizer)


def test_on_ranks_that_share_a_gpu(gpu):
    check_on_ranks(2, skip_together, a_sharded_optimizer, device=gpu)


def test_its_state_dict_is_pytorchs():
    theirs, ours = torch.amp.GradScaler("cpu", 4.0, 3.0, 0.25, 7), GradScaler()
    ours.load_state_dict(theirs.state_dict())
    assert ours.state_dict() == theirs.state_dict()
    ours.update(16)
    assert ours.get_scale() == 16
    assert GradScaler(enabled=False).state_dict() == {}


def test_a_fused_step_does_not_wait_for_the_gpu(gpu, one_rank):
    parallel_state.initialize_model_parallel()
    parameter, scaler = torch.nn.Parameter(torch.ones(3, device=gpu)), GradScaler()
    optimizer = OPTIMIZERS["given the scaler"]([parameter])

    def step():
        scaler.scale(parameter.sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    step()
    before = parameter.detach().clone()
    with no_host_sync():
        step()
    assert (parameter < before).all()
