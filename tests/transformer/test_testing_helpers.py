"""What NVIDIA Apex's own tests and NeMo import from `apex.transformer`."""

import random

import numpy
import pytest
import torch
import torch.nn.functional as F

from apex.transformer import parallel_state, tensor_parallel
from apex.transformer._ucc_util import HAS_UCC
from apex.transformer.pipeline_parallel import build_model, get_forward_backward_func, utils
from apex.transformer.pipeline_parallel.schedules.common import _calc_number_of_params
from apex.transformer.testing import commons
from support import assert_close, run_python
from support.ranks import the_device
from support.transformer import check_on_ranks, pretend

SUITE = """
import os, unittest, torch
import torch.distributed as dist
from apex.distributed_testing import DistributedTestBase, NcclDistributedTestBase, UccDistributedTestBase

class Checks:
    def test_sum(self):
        total = torch.tensor([self.rank + 1.0], device="cpu" if dist.get_backend() == "gloo" else "cuda")
        dist.all_reduce(total)
        self.assertEqual(total.cpu(), torch.tensor([self.world_size * (self.world_size + 1) / 2]))

class Gloo(Checks, DistributedTestBase):
    DISTRIBUTED_BACKEND, world_size = "gloo", 2

    def test_one_rank_fails(self):
        self.assertEqual(self.rank, 0)

class Nccl(Checks, NcclDistributedTestBase): pass
class Ucc(Checks, UccDistributedTestBase): pass

if __name__ == "__main__":
    result = unittest.main(exit=False).result
    for tests in (result.errors + result.failures, result.skipped):
        print(*[test.id().removeprefix("__main__.") for test, _ in tests])
"""


def test_the_base_classes_run_fail_and_skip(tmp_path):
    pytest.importorskip("expecttest")
    (tmp_path / "suite.py").write_text(SUITE)
    done = run_python(tmp_path / "suite.py", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    failed, skipped = done.stdout.splitlines()[-2:]
    has_gpu = torch.cuda.is_available()
    assert failed == "Gloo.test_one_rank_fails", done.stderr
    assert skipped.split() == ["Nccl.test_sum"] * (not has_gpu) + ["Ucc.test_sum"] * (not (has_gpu and HAS_UCC))


def test_the_number_of_parameters():
    assert _calc_number_of_params([torch.nn.Linear(3, 2), commons.IdentityLayer((4, 5))]) == 28


def test_splitting_a_batch():
    batch = [torch.arange(7), -torch.arange(7)]
    parts = utils._split_batch_into_microbatch(batch, _micro_batch_size=2, _global_batch_size=7)
    assert [[x.tolist() for x in part] for part in parts] == [[[k, k + 1], [-k, -k - 1]] for k in (0, 2, 4)]
    utils.setup_microbatch_calculator(0, None, 6, 3, 1)
    assert [part[0].tolist() for part in utils._split_batch_into_microbatch(batch)] == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(AssertionError, match="has 7 rows"):
        list(utils._split_batch_into_microbatch(batch, _global_batch_size=9))


def test_the_seed_reaches_every_generator():
    pretend()

    def draws(seed):
        commons.set_random_seed(seed)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            tracked = torch.rand((), device=the_device()).item()
        return [random.random(), numpy.random.rand(), commons.IdentityLayer(1)().item(), tracked]

    assert draws(1) == draws(1) and all(a != b for a, b in zip(draws(1), draws(2)))
    assert commons.IdentityLayer(10_000, scale=3.0)().std().item() == pytest.approx(3, rel=0.05)


def linear_stages(rank):
    parallel_state.initialize_model_parallel(1, 2)
    utils.setup_microbatch_calculator(rank, None, 4, 2, 1)
    (model,) = build_model(commons.model_provider_func, False, hidden_size=3)
    assert (model.pre_process, model.post_process) == (rank == 0, rank == 1)
    torch.nn.init.constant_(model.layer.layer.weight, rank + 1)
    torch.nn.init.ones_(model.layer.layer.bias)
    batch = [torch.ones(4, 5, 3, device=the_device())]
    reports = get_forward_backward_func(None, 2)(
        commons.fwd_step_func, batch, model, forward_only=False, tensor_shape=(2, 5, 3), dtype=torch.float32
    )
    assert [report["avg"].item() for report in reports] == [2 * 5 * 3 * (3 * 2 * 4 + 1)] * 2 * rank
    assert model.layer.layer.weight.grad.unique().item() == (40 if rank else 60)


def parallel_mlp(rank, sequence_parallel):
    parallel_state.initialize_model_parallel(2, 1)
    x, first, second = (torch.randn(shape).double() for shape in ((3, 4, 6), (24, 6), (6, 24)))
    commons.set_random_seed(0)
    model = commons.mlp_provider_func(6, True, True, sequence_parallel_enabled=sequence_parallel).to(the_device())
    model.dense_h_to_4h.weight.data.copy_(first.chunk(2, 0)[rank])
    model.dense_4h_to_h.weight.data.copy_(second.chunk(2, 1)[rank])
    output, loss_of = commons.ToyParallelMLPFwdBwdStepFunc(sequence_parallel)([x.float().to(the_device())], model)
    want = F.gelu(x.transpose(0, 1) @ first.T) @ second.T
    assert_close(output, want.chunk(2)[rank] if sequence_parallel else want)
    loss, report = loss_of(output)
    assert loss.item() == report["avg"].item() == output.sum().item()


def test_the_toy_models_on_two_ranks():
    check_on_ranks(2, linear_stages, (parallel_mlp, False), (parallel_mlp, True), device=the_device())
