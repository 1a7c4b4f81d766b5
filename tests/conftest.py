"""The test tiers. Without a GPU the kernels run in Triton's interpreter; with one they run on it."""

import gc
import importlib.util
import os

import hypothesis
import pytest
import torch

from apex._runtime import backward_thread
from apex._runtime.signatures import forget_all
from support.amp import forget_amp
from support.interpreter import quicken_the_interpreter
from support.ranks import NCCL_TIERS, TIER, join
from support.transformer import forget_model_parallelism

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    if HAS_TRITON:
        quicken_the_interpreter()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

TIERS = {
    "twin": ("cpu", "torch"),
    "interpreter": ("cpu", "triton"),
    "gpu-twin": ("cuda", "torch"),
    "gpu": ("cuda", "triton"),
    "gpu-default": ("cuda", ""),  # the routing that users get
}
KERNEL_TIERS = ["gpu"] if HAS_GPU else ["interpreter"] if HAS_TRITON else []
TWIN_TIERS = ["twin", "gpu-twin"] if HAS_GPU else ["twin"]


def enter(tier, monkeypatch):
    kind, backend = TIERS[tier]
    monkeypatch.setenv("APEX_BACKEND", backend)
    return torch.device("cuda", 0) if kind == "cuda" else torch.device(kind)


@pytest.fixture(params=TWIN_TIERS + KERNEL_TIERS + ["gpu-default"] * HAS_GPU)
def device(request, monkeypatch):
    """Runs a test once on every path that this machine has."""
    return enter(request.param, monkeypatch)


@pytest.fixture(params=KERNEL_TIERS)
def kernel_device(request, monkeypatch):
    return enter(request.param, monkeypatch)


@pytest.fixture
def gpu(monkeypatch):
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    return enter("gpu", monkeypatch)


@pytest.fixture
def one_rank(tmp_path):
    """A default process group of this process alone: NCCL for GPU tensors, gloo for the rest."""
    join(tmp_path, backend="cpu:gloo,cuda:nccl" if HAS_GPU else "gloo")


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels launched so far."""
    from apex._kernels.launch.launcher import Compiled, Launcher

    names = []
    for owner, method, name_of in (
        (Launcher, "launch_through_triton", lambda self: self.kernel.fn.__name__),
        (Compiled, "__call__", lambda self: self.kernel.name),
    ):

        def record(self, *arguments, launch=getattr(owner, method), name_of=name_of):  # noqa: B008
            names.append(name_of(self))
            return launch(self, *arguments)

        monkeypatch.setattr(owner, method, record)
    return names


@pytest.fixture(autouse=True)
def as_in_a_fresh_process(monkeypatch):
    monkeypatch.delenv("APEX_BACKEND", raising=False)
    torch.manual_seed(0)
    monkeypatch.setattr("apex._runtime.replay.PLAIN_CALLS", 0)  # a test's first call is recorded, its second replayed
    yield
    forget_amp()
    forget_model_parallelism()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    backward_thread._leases.clear()  # a graph that is left in a cycle would keep autograd's threads off
    backward_thread.keep_backward_here(None)
    forget_all()  # a test may have changed launch settings


@pytest.fixture(autouse=True)
def rank_tier(request, monkeypatch):
    monkeypatch.setenv(TIER, getattr(request, "param", "gloo"))


def pytest_addoption(parser):
    parser.addoption("--nccl", action="store_true", help="run the tests of several ranks, on NCCL")


def pytest_configure(config):
    if config.option.nccl and not (HAS_GPU and torch.distributed.is_nccl_available()):
        raise pytest.UsageError("the NCCL tier needs a GPU, and a PyTorch that was built with NCCL.")


def pytest_generate_tests(metafunc):
    if metafunc.config.option.nccl and starts_ranks(metafunc.function.__code__):
        metafunc.parametrize("rank_tier", NCCL_TIERS, indirect=True)


def starts_ranks(code):
    return not {"on_ranks", "check_on_ranks", "started_ranks", "torchrun"}.isdisjoint(code.co_names + code.co_varnames)


def suits_nccl(item):
    """A test that asks for `gpu` puts gloo ranks on it. Of the paths, NCCL gets that of the kernels."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    return "rank_tier" in given and "gpu" not in item.fixturenames and given.get("device", "gpu") == "gpu"


def pytest_collection_modifyitems(config, items):
    if config.option.nccl:
        config.hook.pytest_deselected(items=[item for item in items if not suits_nccl(item)])
        items[:] = filter(suits_nccl, items)
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all the tests, and all that they import


def pytest_runtest_setup(item):
    if item.get_closest_marker("huge"):
        if HAS_GPU:
            torch.cuda.empty_cache()
        if not HAS_GPU or torch.cuda.mem_get_info()[0] < 60 * 2**30:
            pytest.skip("needs a GPU with 60 GiB of free memory")
