import pytest
import torch
import torch.nn.functional as F

import fused_conv_bias_relu as extension
from support import assert_close
from support.layers import DTYPES, small_integers

LAST = torch.channels_last


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["relu", "mask", "no_relu", "scale"])
@pytest.mark.parametrize(("padding", "stride", "layout"), [(1, 2, LAST), (0, 1, torch.contiguous_format)])
def test_both_passes(device, dtype, kind, padding, stride, layout):
    """Backward gets y without the traces that cuDNN's transforms may leave where the sum is 0."""
    exact = [small_integers(*shape).double().requires_grad_() for shape in ((2, 3, 7, 6), (4, 3, 3, 3), (1, 4, 1, 1))]
    convolved, scale = F.conv2d(*exact[:2], None, stride, padding), torch.tensor([2.0, -1, 0.5, 1])[:, None, None]
    mask, upstream = torch.rand(convolved.shape) < 0.7, small_integers(*convolved.shape)
    want = (convolved * (scale if kind == "scale" else 1) + exact[2]) * (mask if kind == "mask" else 1)
    want = want if kind == "no_relu" else want.relu()

    x, w = (t.detach().to(device, dtype, memory_format=layout).requires_grad_() for t in exact[:2])
    bias, scale = exact[2].detach().to(device, dtype).view(2, 2), scale.to(device, dtype)
    dy = upstream.to(device, dtype).mT.contiguous().mT
    with torch.autocast(device.type, torch.bfloat16):
        if kind == "scale":
            y = extension.forward_cscale_cbias_relu([x, w, scale, bias], padding, stride)
            got = extension.backward_cscale_cbias_relu([x, w, scale, y * (y > 0.1), dy], padding, stride)
        elif kind == "no_relu":
            (y,) = extension.forward_no_relu([x, w, bias], padding, stride)
            got = extension.backward_no_relu([x, w, dy], padding, stride)
        else:
            masks = [mask.to(device, torch.int8)] * (kind == "mask")
            (y,) = (extension.forward_mask if masks else extension.forward)([x, w, bias, *masks], padding, stride)
            got = extension.backward([x, w, y * (y > 0.1), dy], padding, stride)

    assert [t.dtype for t in (y, *got)] == [dtype] * 3 + [torch.float32] * (kind != "scale")
    for result, wanted in zip((y, *got), (want, *torch.autograd.grad(want, exact, upstream.double()))):
        assert_close(result, wanted)
        assert not result.requires_grad
    assert y.is_contiguous(memory_format=LAST) and got[0].is_contiguous(memory_format=LAST)
    assert got[1].stride() == w.stride() and torch.equal(dy.float().cpu(), upstream)


def test_the_bias_gradient_is_summed_in_float32(device):
    x, w = (torch.ones(shape, device=device).half() for shape in ((1, 1, 16, 16), (1, 1, 1, 1)))
    assert extension.backward_no_relu([x, w, x * 1024], 0, 1)[2].item() == 2**18


def test_bad_input():
    x, w, y = torch.ones(1, 2, 4, 4), torch.ones(3, 2, 3, 3), torch.ones(1, 3, 2, 2)
    with pytest.raises(RuntimeError, match=r"but y has \(1, 3, 2, 2\)"):
        extension.backward([x, w, y, y[:, :1]], 0, 1)
    with pytest.raises(RuntimeError, match=r"the output has \(1, 3, 4, 4\)"):
        extension.backward_no_relu([x, w, y], 1, 1)
    with pytest.raises(RuntimeError, match="bias has shape"):
        extension.forward([x, w, torch.ones(2)], 0, 1)
