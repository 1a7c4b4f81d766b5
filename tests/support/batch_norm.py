"""Batch norm written out in float64, and the comparison of a layer's step with it."""

from unittest import mock

import torch

from apex.parallel import SyncBatchNorm
from support import assert_close


def replay_after(plain_calls):
    """A context in which the kernels' host code is recorded after this many calls, and replayed from then on."""
    return mock.patch("apex._runtime.replay.PLAIN_CALLS", plain_calls)


def randomised(layer, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in layer.state_dict().items():
            if tensor.is_floating_point():
                values = torch.randn(tensor.shape, generator=generator)
                tensor.copy_(values.exp() if name.endswith("running_var") else values)
    return layer


def make_layer(channels, device="cpu", **options):
    return randomised(SyncBatchNorm(channels, **options)).to(device)


def widened(tensor):
    return None if tensor is None else tensor.detach().cpu().double().requires_grad_()


def formula(layer, x, z, weight, bias):
    """The output, and the buffers as they must be after it."""
    axis = -1 if layer.channel_last else 1
    rows = x.movedim(axis, -1).flatten(0, -2)
    buffers = {name: buffer.cpu().double().clone() for name, buffer in layer.named_buffers()}
    if layer.training or not layer.track_running_stats:
        mean = rows.mean(0)
        variance = (rows - mean).square().mean(0)
    else:
        mean, variance = buffers["running_mean"], buffers["running_var"]
    if layer.training and layer.track_running_stats:
        buffers["num_batches_tracked"] += 1
        share = 1 / buffers["num_batches_tracked"] if layer.momentum is None else layer.momentum
        for name, new in (("running_mean", mean), ("running_var", variance * len(rows) / (len(rows) - 1))):
            buffers[name] = (1 - share) * buffers[name] + share * new.detach()
    y = (x.movedim(axis, -1) - mean) / (variance + layer.eps).sqrt()
    y = (y if weight is None else y * weight + bias).movedim(-1, axis)
    y = y if z is None else y + z
    return y.relu() if layer.fuse_relu else y, buffers


def _results(y, dy, inputs, buffers):
    inputs = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    gradients = torch.autograd.grad(y, list(inputs.values()), dy)
    return {"y": y.detach(), **dict(zip(inputs, gradients)), **buffers}


def expected_step(layer, x, z, dy):
    inputs = dict(zip(("dx", "dz", "dweight", "dbias"), map(widened, (x, z, layer.weight, layer.bias))))
    y, buffers = formula(layer, *inputs.values())
    return _results(y, dy.cpu().double(), inputs, buffers)


def step(layer, x, z, dy):
    x, z = (None if tensor is None else tensor.detach().requires_grad_() for tensor in (x, z))
    y = layer(x) if z is None else layer(x, z)
    buffers = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    return _results(y, dy, {"dx": x, "dz": z, "dweight": layer.weight, "dbias": layer.bias}, buffers)


def assert_steps_agree(got, want):
    assert got.keys() == want.keys()
    for name, value in got.items():
        if value.is_floating_point():
            assert_close(value, want[name], roundings=2)
        else:
            assert value == want[name]


def check_step(layer, x, z=None, dy=None):
    dy = torch.randn_like(x) if dy is None else dy
    want = expected_step(layer, x, z, dy)
    got = step(layer, x, z, dy)
    assert_steps_agree(got, want)
    assert got["y"].dtype == got["dx"].dtype == x.dtype
    return got
