import pytest
import torch

from apex.normalization.instance_norm import InstanceNormNVFuserFunction
from support import assert_close
from support.layers import DTYPES, assert_matches


def formula(x, weight=1.0, bias=0.0, mean=None, variance=None):
    rows = x.flatten(2).mT
    if mean is None:
        mean, variance = rows.mean(1, keepdim=True), rows.var(1, correction=0, keepdim=True)
    return ((rows - mean) / (variance + 0.01).sqrt() * weight + bias).mT.reshape(x.shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("use_input_stats", [True, False])
def test_weight_and_bias_come_before_the_buffers(device, dtype, use_input_stats):
    x = torch.randn(2, 4, 3, 2, 3).to(device, dtype, memory_format=torch.channels_last_3d)
    weight, bias, *buffers = (torch.rand(4).add(0.5).to(device, dtype) for _ in range(4))
    before, rows = [buffer.double().cpu().clone() for buffer in buffers], x.double().cpu().flatten(2)
    y = assert_matches(
        lambda *t: InstanceNormNVFuserFunction.apply(*t, *buffers, use_input_stats, 0.25, 0.01),
        lambda *t: formula(*t, *([] if use_input_stats else before)),
        [x, weight, bias],
        2,
    )
    assert y.is_contiguous(memory_format=torch.channels_last_3d)
    for buffer, old, new in zip(buffers, before, (rows.mean(2), rows.var(2))):
        assert_close(buffer, old.lerp(new.mean(0), 0.25 * use_input_stats))


@pytest.mark.parametrize("absent", [None, torch.empty(()), torch.empty(0)], ids=["None", "0-dim", "empty"])
def test_placeholders(kernel_device, launches, absent):
    x = torch.randn(2, 4, 9, device=kernel_device)
    assert_matches(lambda x: InstanceNormNVFuserFunction.apply(x, *[absent] * 4, True, 0.1, 0.01), formula, [x], 2)
    assert launches
