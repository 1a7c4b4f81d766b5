"""The CPU's autocast makes `torch.cat` refuse the 16-bit dtype that is not its own. What ignores autocast must not."""

import pytest
import torch

import apex_C
import mlp_cuda
from apex.contrib.bottleneck.halo_exchangers import HaloExchangerNoComm, HaloPadder
from apex.optimizers import FusedAdam


def two_steps(x):
    optimizer, x.grad = FusedAdam([x], lr=0.5), x.clone()
    optimizer.step()
    optimizer.step()
    return x


CALLS = {
    "step": two_steps,
    "flatten": lambda x: apex_C.flatten([x, x]),
    "mlp_cuda": lambda x: mlp_cuda.forward(0, 1, [x, x, x])[1],
    "halos": lambda x: HaloPadder(HaloExchangerNoComm([0], 0))(x[None, None], 1, False, True),
}


@pytest.mark.parametrize(("dtype", "other"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
@pytest.mark.parametrize("name", CALLS)
def test_autocast_to_the_other_dtype_changes_nothing(name, dtype, other):
    x = torch.randn(4, 4).to(dtype)
    with torch.autocast("cpu", other):
        got = CALLS[name](x.clone())
    torch.testing.assert_close(got, CALLS[name](x), rtol=0, atol=0)
