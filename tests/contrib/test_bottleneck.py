import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from apex.contrib import bottleneck
from apex.contrib.bottleneck import Bottleneck, HaloExchangerSendRecv, SpatialBottleneck
from apex.contrib.bottleneck.bottleneck import FrozenBatchNorm2d
from apex.contrib.bottleneck.halo_exchangers import HaloPadder
from apex.contrib.peer_memory import PeerHaloExchanger1d, PeerMemoryPool
from support import assert_close
from support.ranks import the_device
from support.transformer import check_on_ranks


def with_random_norms(block):
    for buffer in block.buffers():
        buffer.uniform_(0.5, 1.5)
    return block


def formula(state, x, stride, nhwc):
    def unit(x, conv, norm, **options):
        weight = state[f"{conv}.weight"].permute(0, 3, 1, 2) if nhwc else state[f"{conv}.weight"]
        mean, variance, gain, bias = (
            state[f"{norm}.{name}"].view(-1, 1, 1) for name in ("running_mean", "running_var", "weight", "bias")
        )
        return (F.conv2d(x, weight, **options) - mean) / variance.sqrt() * gain + bias

    x = x.permute(0, 3, 1, 2) if nhwc else x
    y = unit(unit(unit(x, "conv1", "bn1", stride=stride).relu(), "conv2", "bn2", padding=1).relu(), "conv3", "bn3")
    y = y + (unit(x, "downsample.0", "downsample.1", stride=stride) if "downsample.0.weight" in state else x)
    return y.relu().permute(0, 2, 3, 1) if nhwc else y.relu()


@given(st.integers(1, 3), st.sampled_from([4, 6]), st.booleans(), st.booleans(), st.integers(1, 5))
def test_the_block_equals_its_formula(stride, out, nhwc, use_cudnn, height):
    block = with_random_norms(Bottleneck(4, 3, out, stride, use_cudnn=use_cudnn, explicit_nhwc=nhwc))
    block.to(the_device(), torch.float64).get_scale_bias_callable()
    x = torch.randn((2, height, 5, 4) if nhwc else (2, 4, height, 5)).to(block.conv1.weight).requires_grad_()
    got, want = block(x), formula(block.state_dict(keep_vars=True), x, stride, nhwc)
    assert_close(got, want)
    for pair in zip(*(torch.autograd.grad(y.square().sum(), [x, *block.w_conv]) for y in (got, want))):
        assert_close(*pair)


def test_names_order_and_first_values():
    block = Bottleneck(64, 32, 16, explicit_nhwc=True)
    assert list(dict(block.named_children())) == ["downsample", "conv1", "conv2", "conv3", "relu", "bn1", "bn2", "bn3"]
    assert [w.shape for w in block.w_conv] == [(32, 1, 1, 64), (32, 3, 3, 32), (16, 1, 1, 32), (16, 1, 1, 64)]
    assert all(0.95 < w.abs().max() / (3 / w[0].numel()) ** 0.5 <= 1 for w in block.parameters())
    assert (duplicate := copy.deepcopy(block)).w_conv[0] is duplicate.conv1.weight
    assert Bottleneck(4, 2, 4).downsample is None
    norm, x = with_random_norms(FrozenBatchNorm2d(3)), torch.randn(2, 3, 1, 4)
    assert list(norm.state_dict()) == ["weight", "bias", "running_mean", "running_var"] and not list(norm.parameters())
    mean, variance, gain, bias = (
        t.view(3, 1, 1) for t in (norm.running_mean, norm.running_var, norm.weight, norm.bias)
    )
    assert_close(norm(x), (x.double() - mean) / variance.sqrt() * gain + bias)


def test_the_kept_scales_change_only_when_they_are_refilled():
    block, x = Bottleneck(4, 2, 6, use_cudnn=True), torch.randn(1, 4, 3, 3)
    assert block.w_scale is None
    before, refill = block(x), block.get_scale_bias_callable()
    kept = [*block.w_scale, *block.w_bias]
    assert torch.equal(with_random_norms(block)(x), before)
    refill()
    assert_close(block(x), formula(block.state_dict(), x, 1, False))
    assert torch.equal(kept[3], block.downsample[1].get_scale_bias(False)[0]) and kept[3].shape == (1, 6, 1, 1)


@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_and_channels_last_come_out_as_they_went_in(autocast):
    block = with_random_norms(Bottleneck(8, 4, 16, 2)).to(the_device())
    x = torch.randn(2, 8, 6, 6).to(the_device(), torch.bfloat16, memory_format=torch.channels_last)
    want = formula({key: value.double() for key, value in block.state_dict().items()}, x.double(), 2, False)
    for weight in [] if autocast else block.parameters():
        weight.data = weight.data.bfloat16()
    with torch.autocast(x.device.type, torch.bfloat16, autocast):
        y = block(x)
    assert y.dtype == torch.bfloat16 and y.is_contiguous(memory_format=torch.channels_last)
    assert_close(y, want, roundings=6)  # three convolutions and three norms in a row


def exchangers(ranks, index):
    return [
        HaloExchangerSendRecv(ranks, index),
        bottleneck.HaloExchangerAllGather(ranks, index, dist.new_group()),
        bottleneck.HaloExchangerPeer(ranks, index, PeerMemoryPool(0, 0), False),
    ]


def compare_with_the_whole_image(block, index, heights, group=None):
    """`heights` are those of the bands of the output."""
    dim, block = 1 if block.explicit_nhwc else 2, with_random_norms(block).to(the_device(), torch.float64)
    x = torch.randn(2, sum(heights) * block.stride, 5, 4).to(block.conv1.weight)
    x = (x if block.explicit_nhwc else x.permute(0, 3, 1, 2)).requires_grad_()
    want = formula(block.state_dict(keep_vars=True), x, block.stride, block.explicit_nhwc)
    dy, rows = torch.randn(want.shape).to(want), [height * block.stride for height in heights]
    dx, *dweights = torch.autograd.grad(want, [x, *block.w_conv], dy)
    got = block(band := x.detach().split(rows, dim)[index].requires_grad_())
    got.backward(dy.split(heights, dim)[index])
    assert_close(got, want.split(heights, dim)[index])
    assert_close(band.grad, dx.split(rows, dim)[index])
    for weight, dweight in zip(block.w_conv, dweights):
        dist.all_reduce(total := weight.grad.contiguous(), group=group)
        assert_close(total, dweight)


def bands(rank):
    size = dist.get_world_size()
    ranks, index = list(range(size))[::-1], size - 1 - rank
    options = itertools.product((1, 2), (False, True), (False, True))
    for (stride, use_cudnn, nhwc), exchanger in zip(options, itertools.cycle(exchangers(ranks, index))):
        block = SpatialBottleneck(4, 3, 4, stride, use_cudnn=use_cudnn, explicit_nhwc=nhwc)
        block.spatial_parallel_args = (size, index, None, exchanger, 1, False)
        with mock.patch.object(exchanger, "left_right_halo_exchange", wraps=exchanger.left_right_halo_exchange) as spy:
            compare_with_the_whole_image(block, index, [3, 1, 2, 2][:size])
        assert spy.call_count == 2
    with pytest.raises(RuntimeError, match=r"3 rows.*\(2\)"):
        block(torch.ones(1, 3, 2, 4, device=the_device()))


def groups_from_keywords(rank):
    pair, _ = dist.new_subgroups(2)
    compare_with_the_whole_image(SpatialBottleneck(4, 3, 6, spatial_group_size=2), rank % 2, [2, 2], pair)
    pair, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    compare_with_the_whole_image(
        SpatialBottleneck(4, 3, 6, spatial_group_size=2, communicator=pair), rank // 2, [2, 2], pair
    )
    with pytest.raises(RuntimeError, match=r"\(4\).*\(3\)"):
        SpatialBottleneck(4, 3, 6, spatial_group_size=3)
    with pytest.raises(AssertionError, match="the caller is rank"):
        HaloExchangerSendRecv([0, 1, 2, 3], 3 - rank)


def padding(rank):
    size = dist.get_world_size()
    ranks = list(range(size))
    for nhwc, by_rows, layout in itertools.product((0, 1), (0, 1), (torch.contiguous_format, torch.channels_last)):
        dim = 3 - nhwc - by_rows
        whole = torch.randn([3 * size if axis == dim else 2 for axis in range(4)]).to(
            the_device(), memory_format=layout
        )
        want = F.pad(whole, (0, 0) * (3 - dim) + (2, 2)).narrow(dim, 3 * rank, 7)
        padder = HaloPadder(HaloExchangerSendRecv(ranks, rank))
        padded = padder(whole.chunk(size, dim)[rank], 2, nhwc, by_rows)
        padder.wait()
        assert torch.equal(padded, want)
        y = torch.full_like(want, torch.nan, memory_format=layout)
        y.narrow(dim, 2, 3).copy_(whole.chunk(size, dim)[rank])
        assert PeerHaloExchanger1d(ranks, rank, None, 2)(y, by_rows, nhwc) is None
        assert torch.equal(y, want)


@pytest.mark.parametrize("size", [2, 4])
def test_bands_together_equal_the_whole_image(size):
    check_on_ranks(size, bands, padding, *[groups_from_keywords] * (size == 4))


def test_on_ranks_that_share_a_gpu(gpu):
    check_on_ranks(2, bands, padding, device=gpu)


def test_without_communication_the_sides_swap():
    exchanger, x = bottleneck.HaloExchangerNoComm([4, 7], 1), torch.arange(4.0)
    assert (exchanger.left_rank, exchanger.right_rank, exchanger.left_zero, exchanger.right_zero) == (
        4,
        -1,
        False,
        True,
    )
    assert exchanger.left_right_halo_exchange(x[::2], x[1::2], x[::2], x[1::2]) is None
    assert x.tolist() == [1, 0, 3, 2]


def test_bad_input_is_refused():
    alone, x = HaloExchangerSendRecv([0], 0), torch.ones(1, 4, 2, 2)
    for call, error, message in (
        (lambda: Bottleneck(4, 2, 4, groups=2), RuntimeError, "groups is 2"),
        (lambda: Bottleneck(4, 2, 4, explicit_nhwc=True)(x), RuntimeError, r"\(N, H, W, 4\)"),
        (lambda: SpatialBottleneck(4, 2, 4, spatial_parallel_args=(2, 0, None, None, 1, 0)), ValueError, "no halo"),
        (lambda: SpatialBottleneck(4, 2, 4, spatial_parallel_args=(2, 0, None, alone, 1, 0)), ValueError, r"\(1, 0\)"),
        (lambda: HaloExchangerSendRecv([0, 1], 0), AssertionError, r"out of \[0\]"),
        (lambda: alone.left_right_halo_exchange(x, x, x), ValueError, "both"),
        (lambda: alone.left_right_halo_exchange(x, x, x, x[0]), RuntimeError, "right_input_halo"),
        (lambda: HaloPadder(alone)(x, 3, False, True), RuntimeError, "2 long"),
        (lambda: PeerHaloExchanger1d([0], 0, None, 1)(x), RuntimeError, "need 3"),
    ):
        with pytest.raises(error, match=message):
            call()
    assert x.eq(1).all()


@pytest.mark.parametrize("trace", [lambda module: module, torch.fx.symbolic_trace])
def test_the_frozen_norm_refuses_shapes_that_would_broadcast(trace):
    norm, x = trace(FrozenBatchNorm2d(4)), torch.randn(2, 4, 3, 3)
    assert torch.equal(norm(x), x)
    for shape in ((4, 4), (2, 1, 3, 3), (2, 4, 4, 3, 3)):
        with pytest.raises(RuntimeError, match=r"must be \(N, 4, H, W\)"):
            norm(torch.ones(shape))
