"""Models that span devices, and tensors that are not on the current GPU."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from apex import amp, fp16_utils
from apex._distributed.collectives import device_for
from apex._mixed_precision.context import PLAIN
from apex._ops.clipping import clipped_factor
from apex._runtime.upload import is_capturing
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from apex.parallel import DistributedDataParallel
from apex.parallel.LARC import LARC
from support import assert_close
from support.optimizers import OPTIMIZERS

MAKERS = {
    **{name: declaration.make for name, declaration in OPTIMIZERS.items()},
    "adam-clip": functools.partial(FusedAdam, eps=0.01, lr=0.05, clip_grad_norm=0.1),
    "lamb-clip": functools.partial(FusedLAMB, eps=0.01, lr=0.05, clip_grad_norm=0.1),
    "larc": lambda params: LARC(FusedSGD(params, lr=0.1)),
}


@pytest.fixture(params=["cpu cuda:0", "cuda:0 cpu", "cuda:1 cuda:0", "cuda:1 cuda:1"])
def devices(request, gpu, monkeypatch):
    if "cuda:1" in request.param and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.delenv("APEX_BACKEND")
    return request.param.split()


class Split(nn.Module):
    def __init__(self, devices):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(4, 4).to(device) for device in devices)

    def forward(self, factor=1.0):
        x = torch.linspace(-1, 2, 12).view(3, 4)
        for layer in self.layers:
            x = layer(x.to(layer.weight)).tanh()
        return x.float().square().mean() * factor


def trained(devices, make, way):
    """The second step overflows, if there is a loss scale."""
    optimizer = make((model := Split(devices)).parameters())
    scaler = torch.amp.GradScaler(torch.device(devices[-1]).type, 8.0, enabled=way == "GradScaler")
    if way == "amp":
        model, optimizer = amp.initialize(model, optimizer, opt_level="O0", loss_scale="dynamic", verbosity=0)
    if way == "FP16_Optimizer":
        optimizer = fp16_utils.FP16_Optimizer(optimizer, dynamic_loss_scale=True, verbose=False)
    for step in range(3):
        optimizer.zero_grad()
        loss = model(torch.inf if step == 1 and way != "clipped" else 1.0)
        if way == "amp":
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
        elif way == "FP16_Optimizer":
            optimizer.backward(loss)
        else:
            scaler.scale(loss).backward()
        if way == "clipped":
            clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
        optimizer.load_state_dict(optimizer.state_dict())
    return list(model.parameters())


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@pytest.mark.parametrize("way", ["clipped", "GradScaler", "amp", "FP16_Optimizer"])
@pytest.mark.parametrize("name", MAKERS)
def test_a_split_model_trains_like_a_whole_one(name, way, devices):
    if way == "GradScaler" and "cpu" in devices:
        pytest.skip("PyTorch's scaler serves one kind of device")
    for got, want in zip(trained(devices, MAKERS[name], way), trained(["cpu", "cpu"], MAKERS[name], way)):
        assert_close(got, want, roundings=4)


def test_the_adam_of_2019_takes_a_scale_and_norms_from_any_device(devices):
    results = []
    for places in (devices, ["cpu", "cpu"]):
        model = Split(places)
        optimizer = OPTIMIZERS["adam-2019"].make([{"params": layer.parameters()} for layer in model.layers])
        model(400.0).backward()
        scale, norm = (torch.full((1,), 4.0, device=place) for place in places)
        optimizer.step(scale=scale, grad_norms=[norm * 9, None])
        optimizer.step(scale=scale)
        results.append(list(model.parameters()))
    for pair in zip(*results):
        assert_close(*pair, roundings=4)


def test_ddp_takes_a_split_model(devices, one_rank):
    if len({device for device in devices if device != "cpu"}) > 1:
        pytest.skip("NCCL wants a group for each GPU")
    model, plain = DistributedDataParallel(Split(devices), 1, gradient_average=False), Split(devices)
    for _ in range(3):
        for each in (model, plain):
            each().backward()
    for got, want in zip(model.parameters(), plain.parameters()):
        assert_close(got.grad, want.grad)


def test_scalars_of_two_fake_gpus_combine(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # or else it would start the real ones
    with FakeTensorMode():
        first, second = (torch.ones(1, device=f"cuda:{index}") for index in range(2))
        assert clipped_factor(first, second, 1.0).device == second.device
        assert PLAIN.scaled(first).scaled(second).inverse_scale.device == first.device


def test_a_message_stays_on_its_gpu_whichever_is_current(one_rank, monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert [device_for(None, torch.device(name)).index for name in ("cuda:1", "cpu")] == [1, 3]


def test_capture_is_asked_of_the_tensors_gpu(monkeypatch):
    current = [0]

    class Chosen:
        def __init__(self, device):
            self.index = device.index

        def __enter__(self):
            current.append(self.index)

        def __exit__(self, *_):
            current.pop()

    monkeypatch.setattr(torch.cuda, "device", Chosen)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1] == 0)
    assert [is_capturing(torch.device("cuda", index)) for index in range(2)] == [True, False]
