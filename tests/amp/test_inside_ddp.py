"""mmengine and Lightning call `amp.initialize` on the module inside a DistributedDataParallel that already exists."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from apex import amp
from support.amp import make_model, train
from support.ranks import on_ranks, the_device


def run(rank, level, wrap_first, with_batch_norm, options):
    model = make_model("cpu") if with_batch_norm else nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    optimizer, hooked = torch.optim.SGD(model.to(the_device()).parameters(), lr=0.5), []
    group = dist.new_group([0, 1])  # the third rank takes no part, so the default group would hang
    if rank == 2:
        return None

    def wrap():
        wrapper = nn.parallel.DistributedDataParallel(model, process_group=group, **options)
        wrapper.register_comm_hook(group, lambda state, bucket: hooked.append(1) or allreduce_hook(state, bucket))
        return wrapper

    wrapper = wrap() if wrap_first else None
    amp.initialize(model, optimizer, opt_level=level, loss_scale=8.0, verbosity=0)
    return train(wrapper or wrap(), optimizer, range(10 * rank, 10 * rank + 3)), len(hooked)


@pytest.mark.parametrize(
    ("level", "with_batch_norm", "options"),
    [
        ("O1", False, {}),
        ("O2", False, {}),
        ("O2", True, {"gradient_as_bucket_view": True, "find_unused_parameters": True}),
        ("O3", False, {"static_graph": True}),
    ],
)
def test_it_trains_as_if_it_had_been_wrapped_afterwards(level, with_batch_norm, options):
    got, want = (on_ranks(3, run, level, wrap_first, with_batch_norm, options) for wrap_first in (True, False))
    for weights, hook_calls in got[:2]:
        torch.testing.assert_close(weights, want[0][0], rtol=0, atol=0)
        assert hook_calls == want[0][1] > 0
