import pytest
import torch

from apex.normalization import InstanceNorm3dNVFuser
from support import assert_close, no_host_sync


def step(norm, x, dy):
    x = x.detach().requires_grad_()
    y = norm(x)
    return y, *torch.autograd.grad(y, [x, *norm.parameters()], dy)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=["first", "last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("track", [False, True])
@pytest.mark.parametrize("affine", [False, True])
def test_equals_pytorch_in_training_and_evaluation(device, affine, track, dtype, layout):
    options = {"eps": 1e-3, "momentum": 0.3, "affine": affine, "track_running_stats": track}
    ours, theirs = InstanceNorm3dNVFuser(3, **options, device=device), torch.nn.InstanceNorm3d(3, **options).double()
    for parameter in ours.parameters():
        parameter.data += torch.rand_like(parameter)
    theirs.load_state_dict(ours.state_dict())
    for training in (True, True, False):
        x, dy = (torch.randn(2, 2, 3, 3, 4, 5) + 1).to(dtype)
        got = step(ours.train(training), x.to(device, memory_format=layout), dy.to(device))
        for result, want in zip(got, step(theirs.train(training), x.double(), dy.double()), strict=True):
            assert_close(result, want, dtype=dtype)
        assert all(t.dtype == dtype and t.is_contiguous(memory_format=layout) for t in got[:2])
        for name, want in theirs.state_dict().items():
            assert_close(ours.state_dict()[name].float(), want)


def test_the_reported_case_without_affine(device):
    x = torch.randn(1, 16, 8, 8, 8)
    assert_close(InstanceNorm3dNVFuser(16, affine=False)(x.to(device)), torch.nn.InstanceNorm3d(16)(x.double()))


def test_no_momentum_leaves_the_running_statistics(device):
    norm = InstanceNorm3dNVFuser(2, momentum=None, track_running_stats=True, device=device)
    norm(torch.randn(2, 2, 2, 2, 2, device=device))
    assert norm.running_mean.tolist() == [0, 0] and norm.running_var.tolist() == [1, 1]


def test_an_empty_batch(device):
    assert InstanceNorm3dNVFuser(2)(torch.empty(0, 2, 3, 3, 3, device=device)).shape == (0, 2, 3, 3, 3)


@pytest.mark.parametrize(
    ("shape", "words"), [((3, 2, 2, 2), "needs 5"), ((2, 4, 2, 2, 2), "4 channels"), ((2, 3, 1, 1, 1), "more than 1")]
)
def test_bad_input_changes_nothing(device, shape, words):
    norm = InstanceNorm3dNVFuser(3, affine=True, track_running_stats=True, device=device)
    with pytest.raises(ValueError, match=words):
        norm(torch.ones(shape, device=device))
    assert norm.running_mean.tolist() == [0, 0, 0]


def test_other_channels_only_warn_without_affine(device):
    with pytest.warns(UserWarning, match="num_features"):
        InstanceNorm3dNVFuser(3)(torch.randn(1, 4, 2, 2, 2, device=device))


def test_no_host_sync(gpu):
    norm = InstanceNorm3dNVFuser(32, affine=True, track_running_stats=True, device=gpu)
    x = torch.randn(2, 16, 16, 16, 32, device=gpu).movedim(-1, 1)
    want = step(norm, x, x)
    with no_host_sync():
        got = step(norm, x, x)
    assert all(map(torch.equal, got, want))
