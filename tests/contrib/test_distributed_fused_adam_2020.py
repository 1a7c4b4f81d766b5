import io
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex.contrib.optimizers import distributed_fused_adam
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.optimizers.distributed_fused_adam_v2 import DistributedFusedAdamV2 as V2
from apex.contrib.optimizers.distributed_fused_adam_v3 import DistributedFusedAdamV3 as V3
from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB
from apex.optimizers import FusedAdam
from support import ROOT, assert_close
from support.data_parallel import Branches, loss_of, weights_of
from support.optimizers import Declaration, Reference, adam_2019_update, are_equal
from support.ranks import on_ranks, the_device

STEPS, OVERFLOWS = 6, (1, 4)
VARIANTS = [
    (V2, {}),
    (V2, {"compute_L2_grad_norm": True, "max_grad_norm": 0.1, "eps_inside_sqrt": True}),
    (V3, {"predivide": False, "max_grad_norm": 0.1, "bias_correction": False}),
    (DistributedFusedAdam, {"max_grad_norm": 0.1, "dwu_num_blocks": 8, "e5m2_allgather": True}),
]


def as_mlperf_drives_it(rank):
    """At the first overflow it does not call `step`. At the second it does."""
    results = []
    for kind, options in VARIANTS:
        model, norms = Branches(seed=rank).to(the_device()), []
        optimizer = Declaration(kind, adam_2019_update, options).make(model.parameters())
        for step in range(STEPS):
            model.zero_grad()
            optimizer.set_last_step(step == STEPS - 1)
            optimizer.set_global_scale(torch.tensor([2.0**step], device=the_device()) if step % 2 else 2.0**step)
            (loss_of(model, rank, step) * (math.inf if rank == 1 and step in OVERFLOWS else 2**step)).backward()
            optimizer.complete_reductions()
            norms.append(optimizer.L2_grad_norm)
            if step != OVERFLOWS[0]:
                assert optimizer.step(lambda: "loss", skip_overflow_check=True) == "loss"
            if kind is V3:
                assert optimizer.has_overflow is (step in OVERFLOWS)
            else:
                seen = [optimizer.peek_overflow, optimizer.has_overflow, optimizer.has_overflow]
                assert seen == [step == OVERFLOWS[1]] * 2 + [False]
        results.append((weights_of(model), norms))
    return results


def one_process(ranks, options, steps):
    model, norms = Branches().double(), {}
    reference = Reference(Declaration(None, adam_2019_update, options), params := list(model.parameters()))
    for step in steps:
        for p in params:
            p.grad = torch.zeros_like(p)
        for rank in range(ranks):
            (loss_of(model, rank, step) / (ranks if options.get("predivide", True) else 1)).backward()
        norms[step] = nn.utils.get_total_norm([p.grad for p in params]).item() * 2**step
        reference.step()
        for p, value in zip(params, reference.values):
            p.data.copy_(value)
    return reference.values, norms


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_equal_one_process_and_skip_together(ranks):
    for (kind, options), *results in zip(VARIANTS, *on_ranks(ranks, as_mlperf_drives_it), strict=True):
        wanted, wanted_norms = one_process(ranks, options, sorted(set(range(STEPS)).difference(OVERFLOWS)))
        for weights, norms in results:
            assert are_equal(weights, results[0][0])
            for pair in zip(weights, wanted):
                assert_close(*pair, roundings=2)
            if kind is V3 or options.get("compute_L2_grad_norm"):
                finite = {step: norm for step, norm in enumerate(norms) if math.isfinite(norm)}
                assert finite == pytest.approx(wanted_norms, rel=1e-5)
            else:
                assert norms == [None] * STEPS


def under_a_grad_scaler(rank):
    model, scaler = Branches().to(the_device()), torch.amp.GradScaler(the_device().type, 64.0)
    optimizer = Declaration(V3, adam_2019_update, {"max_grad_norm": 0.1}).make(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, rank, step) * (math.inf if step == OVERFLOWS[rank] else 1)).backward()
        if step % 2:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return weights_of(model), scaler.get_scale()


def test_under_a_grad_scaler_one_ranks_overflow_is_skipped_by_all():
    wanted, _ = one_process(2, {"max_grad_norm": 0.1}, sorted(set(range(STEPS)).difference(OVERFLOWS)))
    for weights, scale in on_ranks(2, under_a_grad_scaler):
        assert scale == 16
        for pair in zip(weights, wanted):
            assert_close(*pair, roundings=2)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, 0, step).backward()
        optimizer.step()
    return weights_of(model)


def made(model, kind=V2):
    return Declaration(kind, adam_2019_update).make(model.parameters())


@pytest.mark.parametrize("kind", [V2, V3])
def test_float16_weights_loaded_late_count_and_a_checkpoint_resumes_exactly(one_rank, device, kind):
    model, other = (Branches(seed).to(device).half() for seed in (1, 2))
    optimizer, fresh = made(model, kind), made(other, kind)
    model.load_state_dict(Branches().state_dict())
    for pair in zip(train(model, optimizer, range(2)), one_process(1, {}, range(2))[0]):
        assert_close(*pair, roundings=4)
    torch.save((model.state_dict(), optimizer.state_dict()), stream := io.BytesIO())
    for part, saved in zip((other, fresh), torch.load(io.BytesIO(stream.getvalue()), weights_only=True)):
        part.load_state_dict(saved)
    assert are_equal(train(other, fresh, range(2, 4)), train(model, optimizer, range(2, 4)))


def test_the_first_checkpoint_format_resumes(one_rank):
    saved, model = torch.load(ROOT / "tests/data/sharded_adam_2020-1.pt", weights_only=True), Branches(seed=1)
    (optimizer := made(model)).load_state_dict(saved["optimizer"])
    model.load_state_dict(saved["model"])
    for pair in zip(train(model, optimizer, range(3, 5)), one_process(1, {}, range(5))[0]):
        assert_close(*pair, roundings=2)


def test_neither_lamb_nor_a_plain_optimizer_takes_its_checkpoint(one_rank):
    adam, lamb = made(Branches()), DistributedFusedLAMB(Branches().parameters())
    made(Branches(), V3).load_state_dict(adam.state_dict())
    for source, target in ((adam, lamb), (lamb, adam)):
        with pytest.raises(ValueError, match="the checkpoint is of a sharded"):
            target.load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match="One rank's share"):
        FusedAdam(Branches().parameters()).load_state_dict(adam.state_dict())


def test_misuse_is_named(one_rank):
    for name in ("amsgrad", "use_mt"):
        with pytest.raises(RuntimeError, match=name):
            V3(Branches().parameters(), **{name: True})
    with pytest.raises(TypeError, match="bucket_cap_mb"):
        DistributedFusedAdam(Branches().parameters(), max_grad_norm=1.0, bucket_cap_mb=1)
    assert type(DistributedFusedAdam(Branches().parameters(), amsgrad=False)) is DistributedFusedAdam


def as_nemo_coalesces(rank):
    manager, append = distributed_fused_adam._coalescing_manager, distributed_fused_adam._coalescing_manager_append_work
    tensors, requests = torch.full((3, 2), rank + 1.0, device=the_device()), []
    with manager(None, the_device(), requests):
        requests.append(dist.all_reduce(tensors[0], async_op=True))
    requests.pop().wait()
    for tensor, is_async in zip(tensors[1:], (True, False)):
        with manager(None, the_device(), async_ops=is_async) as cm:
            append(cm, dist.all_reduce(tensor, async_op=True))
            append(cm, None)
        assert len(cm.works) == is_async
        cm.wait()
    return tensors.unique().tolist()


def test_the_coalescing_manager_in_both_its_forms():
    assert on_ranks(2, as_nemo_coalesces) == [[3]] * 2
