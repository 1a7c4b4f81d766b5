"""A step that runs out of memory has changed nothing, and may be tried again."""

import contextlib
import copy
import itertools

import pytest
import torch
from torch import nn

from apex import amp
from apex.optimizers import FusedAdam, FusedSGD
from apex.parallel.LARC import LARC
from support import assert_close
from support.amp import backward
from support.memory import Budget, FailingAllocations
from support.optimizers import are_equal, copies, laid_out
from support.training import WAYS

pytestmark = pytest.mark.filterwarnings("ignore")

OURS = {name: way for name, way in WAYS.items() if way.rule.kind.__module__.startswith("apex.")}


@pytest.fixture(params=["cpu", "cuda", "cuda-twin"] if torch.cuda.is_available() else ["cpu"])
def anywhere(request, monkeypatch):
    """Not the interpreter, which copies what it is given."""
    monkeypatch.setenv("APEX_BACKEND", "triton" if request.param == "cuda" else "torch")
    return torch.device(request.param.partition("-")[0])


def start(way, device, sizes):
    """The second group needs more than the first, and has a tensor with gaps."""
    torch.manual_seed(0)
    model = nn.ParameterDict({"a": torch.randn(sizes[0])}).to(device, way.dtype)
    second = FusedSGD([torch.zeros(1, device=device, requires_grad=True)], lr=0.1)
    optimizer = way.start(model, second)
    values = torch.randn(sizes[1]).to(model["a"])
    model["b"] = nn.Parameter(values if way.is_sharded else laid_out(values, "gaps"))
    optimizer.add_param_group({"params": [model["b"]]})
    return model, optimizer


def step_within(shortage, way, model, optimizer):
    """Whether the step had to be tried again."""
    optimizer.zero_grad()
    way.backward(
        sum((p.float() * torch.linspace(-1, 1, len(p), device=p.device)).sum() for p in model.values()), [optimizer]
    )
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    try:
        with shortage:
            way.step(optimizer)
    except torch.OutOfMemoryError:
        after = model.state_dict(), optimizer.state_dict()
        for state in (before[1], after[1]):
            state.pop("loss_scaler", None)
        torch.testing.assert_close(after, before, rtol=0, atol=0)
    else:
        return False
    way.step(optimizer)
    return True


def sweep(way, device, sizes, shortages):
    """At the first step and at a later one, for ever milder shortages until there is enough."""

    def run(shortage_at):
        model, optimizer = start(way, device, sizes)
        return [step_within(shortage_at(), way, model, optimizer) for _ in range(2)], copies(model.values())

    _, want = run(contextlib.nullcontext)
    for number, shortage in enumerate(shortages):
        retried, got = run(shortage)
        assert are_equal(got, want)
        if not any(retried):
            assert number > 0
            return


@pytest.mark.parametrize("name", [name for name, way in OURS.items() if not way.is_sharded])
def test_whichever_allocation_fails(name, anywhere):
    shortages = (lambda allowed=allowed: FailingAllocations(allowed, least=100) for allowed in itertools.count())
    sweep(OURS[name], anywhere, (100, 300), shortages)


@pytest.mark.parametrize("name", [name for name, way in OURS.items() if way.is_sharded])
def test_however_little_a_sharded_optimizer_has(name, anywhere, one_rank):
    shortages = (lambda size=size: Budget(size) for size in itertools.count(2**16, 2**20))
    sweep(OURS[name], anywhere, (2**16, 2**18), shortages)


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_unscaling_that_fails_is_done_by_the_step(level, anywhere):
    model = nn.ParameterList([torch.zeros(100, device=anywhere), torch.zeros(100, device=anywhere)])
    _, optimizer = amp.initialize(model, FusedSGD(model.parameters(), lr=1.0), opt_level=level, loss_scale=8.0)
    backward(model[0].sum(), optimizer)
    block = amp.scale_loss(model[0].sum() + model[1].sum(), optimizer)
    block.__enter__().backward()
    with contextlib.suppress(torch.OutOfMemoryError), FailingAllocations(0, least=100):
        block.__exit__(None, None, None)
    optimizer.step()
    assert [p.unique().tolist() for p in model] == [[-2], [-1]]


def test_larc_takes_its_rates_back(anywhere):
    results = []
    for fails in (True, False):
        torch.manual_seed(0)
        p = nn.Parameter(torch.randn(100, device=anywhere))
        p.grad, inner = torch.randn_like(p), FusedSGD([p], lr=1.0, weight_decay=0.1)
        optimizer, failures = LARC(inner), [torch.OutOfMemoryError] * fails

        def fail_once(*_, failures=failures):
            if failures:
                raise failures.pop()

        inner.register_step_pre_hook(fail_once)
        try:
            optimizer.step()
        except torch.OutOfMemoryError:
            optimizer.step()
        results.append(p)
    assert_close(*results)


@pytest.mark.parametrize("overflows", [False, True])
def test_on_a_gpu_that_is_really_full(overflows, gpu):
    model = nn.ParameterList([torch.zeros(size, device=gpu) for size in (2**10, 2**24)])
    optimizer = FusedAdam([{"params": [p]} for p in model], lr=0.25)
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=8.0, verbosity=0)
    backward(sum(p.float().sum() for p in model) * (torch.inf if overflows else 1.0), optimizer)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**24) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            optimizer.step()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not optimizer.state
    optimizer.step()
    assert [p.unique().tolist() for p in model] == [[0 if overflows else -0.25]] * 2
