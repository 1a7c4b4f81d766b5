"""Whatever happens between the replays of a CUDA graph, they go on as eager steps would."""

import copy
import math

import pytest
import torch
from torch import nn

from apex.optimizers import FusedAdam, FusedSGD
from support.optimizers import OPTIMIZERS, are_equal, copies, fill_grads, make_params
from support.training import WAYS

pytestmark = pytest.mark.filterwarnings("ignore")

GRAPHED = [
    *(
        f"{name}-O2"
        for name in ("adamw", "adam-capturable", "adam-2019", "adam-clip", "lamb", "novograd", "sgd-nesterov")
    ),
    *("adamw-O1", "adam-capturable-float16", "lamb-mixed-float16", "adam-remainders", "adam-2019-general"),
]


class Run:
    def __init__(self, way, device):
        self.way, self.model = way, nn.ParameterDict({"a": torch.linspace(-1, 1, 64)}).to(device, way.dtype)
        self.optimizer = way.start(self.model, FusedSGD([torch.zeros(1, device=device, requires_grad=True)], lr=0.1))
        self.slope = torch.ones((), device=device)

    def backward(self):
        self.optimizer.zero_grad(set_to_none=True)
        self.way.backward((self.model["a"].float() - 2).square().sum() * self.slope, [self.optimizer])

    def step(self):
        self.backward()
        self.optimizer.step()

    def parts(self):
        return [self.model, self.optimizer, *self.way.parts()]


def captured(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        function()
    return graph.replay


@pytest.fixture
def side_stream(gpu):
    with torch.cuda.stream(torch.cuda.Stream()):
        yield gpu


@pytest.mark.parametrize("name", GRAPHED)
def test_eager_steps_overflows_and_a_roll_back_between_replays(name, side_stream):
    results = []
    for is_graphed in (False, True):
        run = Run(WAYS[name], side_stream)
        run.step(), run.step()
        saved = copy.deepcopy([part.state_dict() for part in run.parts()])
        replay = captured(run.step) if is_graphed else run.step
        replay(), run.step(), replay()
        first = copies(run.model.values())
        for part, state in zip(run.parts(), saved):
            part.load_state_dict(state)
        litter = [torch.full((64,), math.nan, device=side_stream) for _ in range(64)]  # takes whatever was freed
        for slope in (1.0, math.inf if run.way.skips else 1.0, 0.5):
            run.slope.fill_(slope)
            replay()
        results.append([*first, *run.model.values(), getattr(run.optimizer, "grad_norm", None) or run.slope])
        assert all(tensor.isnan().all() for tensor in litter)
    assert are_equal(*results)


def test_an_eager_step_obeys_the_overflows_of_a_graphed_backward(side_stream):
    results = []
    for is_graphed in (False, True):
        run = Run(WAYS["adamw-O1"], side_stream)
        run.step()
        replay = captured(run.backward) if is_graphed else run.backward
        for slope in (1.0, math.inf, 0.5):
            run.slope.fill_(slope)
            replay()
            run.optimizer.step()
        results.append(list(run.model.values()))
    assert are_equal(*results)


def test_a_rate_assigned_after_the_capture_reaches_the_graph_at_the_next_eager_step(side_stream):
    optimizer = FusedAdam(params := make_params(side_stream), capturable=True)
    fill_grads(params)
    optimizer.step()
    replay, before = captured(optimizer.step), copies(params)
    group = optimizer.param_groups[0]
    aside, group["lr"] = group["lr"], 0.0
    optimizer.step(), replay()
    assert are_equal(params, before)
    group["lr"] = aside
    optimizer.step()
    assert group["lr"].item() == pytest.approx(1e-3)
    group["lr"].fill_(0)
    before = copies(params)
    replay()
    assert are_equal(params, before)


@pytest.mark.parametrize(
    ("options", "steps", "message"),
    [
        ({"capturable": True}, 0, "would reset the state"),
        ({"stochastic_rounding": True, "bias_correction": False}, 1, "counts its steps on the host"),
    ],
)
def test_what_replays_would_get_wrong_is_refused(options, steps, message, side_stream):
    optimizer = FusedAdam(params := make_params(side_stream, torch.bfloat16), **options)
    fill_grads(params)
    for _ in range(steps):
        optimizer.step()
    with pytest.raises(RuntimeError, match=message):
        captured(optimizer.step)


@pytest.mark.parametrize("name", ["adam-capturable", "lamb-mixed"])
def test_a_capturable_optimizer_loads_in_place(name, device):
    def tensors():
        group = optimizer.param_groups[0]
        return [group["lr"], group["step"], *(value for entry in optimizer.state.values() for value in entry.values())]

    optimizer = OPTIMIZERS[name].make(params := make_params(device, torch.float16))
    fill_grads(params)
    optimizer.step()
    saved, held, values = copy.deepcopy(optimizer.state_dict()), tensors(), copies(tensors())
    optimizer.step()
    optimizer.load_state_dict(saved)
    assert list(map(id, tensors())) == list(map(id, held))
    assert are_equal(held, values)
