import subprocess
import threading
import warnings

import pytest
import torch

import apex
from apex._runtime import gate
from support import run_python

GPU = torch.device("cuda", 0)


@pytest.fixture
def failing_probe(monkeypatch):
    """Makes the probe of a GPU, real or not, raise a given error."""
    probe = pytest.importorskip("apex._kernels.launch.probe")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(gate, "_unwarned", threading.Lock())
    monkeypatch.setattr(gate, "_working", set())
    monkeypatch.setattr(probe, "check_toolchain", lambda: None)
    gate.kernel_problem.cache_clear()

    def fail_with(error):
        def fail(device):
            raise error

        monkeypatch.setattr(probe, "probe", fail)

    yield fail_with
    gate.kernel_problem.cache_clear()


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (ModuleNotFoundError("No module named 'triton'"), "Install the Triton release"),
        (RuntimeError("Failed to find C compiler. Please specify via CC"), "Install gcc"),
        (FileNotFoundError(2, "No such file or directory", "/no/cc"), "Install gcc"),
        (subprocess.CalledProcessError(1, "gcc"), "python3-dev"),
        (PermissionError(13, "Permission denied", "/cache"), "TRITON_CACHE_DIR"),
        (AssertionError("libcuda.so cannot found!"), "TRITON_LIBCUDA_PATH"),
    ],
)
def test_a_failed_probe_warns_once_with_the_fix_unless_triton_is_forced(error, fix, failing_probe, monkeypatch):
    monkeypatch.setenv("CC", "/no/cc")
    failing_probe(error)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [gate.kernels_run_on(device) for device in (GPU, GPU, torch.device("cuda", 1))] == [False] * 3
    assert [fix in str(warning.message) for warning in caught] == [True]
    monkeypatch.setenv("APEX_BACKEND", "triton")
    with pytest.raises(RuntimeError, match=fix):
        gate.kernels_run_on(GPU)


def test_an_unknown_backend_is_refused(monkeypatch):
    monkeypatch.setenv("APEX_BACKEND", "cuda")
    with pytest.raises(ValueError, match="APEX_BACKEND is 'cuda'"):
        apex.uses_kernels("cpu")


def test_forcing_triton_without_a_gpu_raises():
    done = run_python("-c", "import apex; apex.uses_kernels('cpu')", APEX_BACKEND="triton", CUDA_VISIBLE_DEVICES="")
    assert "there is no GPU" in done.stderr


def test_only_plain_eager_tensors_take_kernels(kernel_device, monkeypatch):
    class Subclass(torch.Tensor):
        pass

    x = torch.ones(2, device=kernel_device)
    assert gate.use_kernel(x, None, torch.nn.Parameter(x), small=True)
    assert not any(gate.use_kernel(x, other) for other in (x.double(), x.to("meta"), x.as_subclass(Subclass)))
    seen = []
    torch.vmap(lambda row: seen.append(gate.use_kernel(x)) or row)(x)
    with torch.autograd.forward_ad.dual_level():
        seen.append(gate.use_kernel(x))
    monkeypatch.setenv("APEX_BACKEND", "torch")
    assert [*seen, gate.use_kernel(x)] == [False] * 3


def test_by_default_a_gpu_takes_kernels_for_all_but_small_problems(gpu, monkeypatch):
    monkeypatch.delenv("APEX_BACKEND")
    x = torch.ones(2, device=gpu)
    assert [gate.use_kernel(x), gate.use_kernel(x, small=True), gate.use_kernel(x.cpu())] == [True, False, False]


def test_the_launchers_key_tells_apart_all_that_triton_does():
    launcher = pytest.importorskip("apex._kernels.launch.launcher")
    x = torch.ones(8)
    keys = []
    for argument in (x, x[1:], x.half(), None, 1.0, 1, 3, 16, 2**31, 2**31 + 1, (x,), (x, 1.0), (x[1:], 1.0)):
        keys.append([])
        launcher._specialise([argument], keys[-1])
    assert len(set(map(tuple, keys))) == len(keys)
