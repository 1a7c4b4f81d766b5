"""The norms of `apex.nn` in float64."""

import torch

from support import assert_close


def leaf(device, *shape, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype).requires_grad_()


def doubles(*tensors):
    return [None if tensor is None else tensor.detach().double().requires_grad_() for tensor in tensors]


def norm_formula(x, weight=None, bias=None, centred=False, zero_centered=False, group_size=None, eps=1e-5):
    """Over the last dimension."""
    groups = x.unflatten(-1, (-1, group_size or x.shape[-1]))
    if centred:
        groups = groups - groups.mean(-1, keepdim=True)
    y = (groups / (groups.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(-2)
    if weight is not None:
        y = y * (weight + zero_centered)
    return y if bias is None else y + bias


def assert_same_gradients(got, leaves, want, references, roundings=1, dtype=None):
    """Of the outputs `got` by `leaves`, and of `want` by `references`. Leaves that are None or frozen are left out."""
    pairs = [(ours, theirs) for ours, theirs in zip(leaves, references) if ours is not None and ours.requires_grad]
    (leaves, references), grads = zip(*pairs), [torch.randn_like(output) for output in got]
    found = torch.autograd.grad(got, leaves, grads, materialize_grads=True)
    wanted = torch.autograd.grad(want, references, [grad.double() for grad in grads], materialize_grads=True)
    for ours, theirs, given in zip(found, wanted, leaves):
        assert ours.dtype == given.dtype
        assert_close(ours, theirs, roundings, dtype)


def coarsest(*tensors):
    return max((t.dtype for t in tensors if t is not None), key=lambda dtype: torch.finfo(dtype).eps)


# Each gives the values of a 3-D tensor in another layout.
LAYOUTS = {
    "dense": lambda t: t,
    "transposed": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "every other column": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "half of wider rows": lambda t: torch.cat([t, t], -1)[..., t.shape[-1] :],
    "off alignment": lambda t: torch.cat([t[..., :1], t], -1)[..., 1:],
    "late start": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}
