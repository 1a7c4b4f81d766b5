"""NVIDIA Apex's install commands. Nothing here needs a network."""

import os
import shutil
import subprocess
import sysconfig
import venv

import pytest

from support import ROOT

FLAGS = ["--build-option=--cpp_ext", "--build-option=--cuda_ext --parallel 8", "--global-option=--fmha", "other=1"]
WHERE = "import importlib.util as u; print(*[u.find_spec(name).origin for name in ('apex', 'amp_C')], sep='\\n')"


@pytest.fixture
def run(tmp_path):
    """Runs the Python of a new environment, which borrows this one's packages, in a copy of the checkout."""
    checkout = tmp_path / "apex"
    for name in ("src", "shims"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    venv.create(tmp_path / "venv", symlinks=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "zz_last_on_the_path.pth").write_text(sysconfig.get_path("purelib"))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PYTHONDONTWRITEBYTECODE": "1", "APEX_CUDA_EXT": "1"}

    def run(*arguments, cwd=checkout):
        command = [tmp_path / "venv" / "bin" / "python", *arguments]
        return subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=600)

    return run


@pytest.mark.parametrize(
    ("command", "places"),
    [
        (["setup.py", "install", "--cuda_ext", "--cpp_ext", "--parallel", "8"], ["venv", "venv"]),
        (["setup.py", "--cpp_ext", "develop"], ["apex/src", "apex/shims"]),
        (
            ["-m", "pip", "install", "--no-build-isolation", *[f"--config-settings={f}" for f in FLAGS], "."],
            ["venv"] * 2,
        ),
    ],
    ids=["install", "develop", "pip"],
)
def test_a_command_installs_everything_and_leaves_the_checkout_as_it_was(run, tmp_path, command, places):
    before = sorted((tmp_path / "apex").rglob("*"))
    done = run(*command)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("build flags are not needed") == (command[0] == "setup.py")
    found = run("-c", WHERE, cwd=tmp_path).stdout.splitlines()  # beside a clone named apex
    assert [path.startswith(str(tmp_path / place)) for path, place in zip(found, places)] == [True, True]
    assert sorted((tmp_path / "apex").rglob("*")) == before and not list(tmp_path.rglob("*.egg*"))


def test_a_prefix_is_passed_on(run, tmp_path):
    assert run("setup.py", "install", "--cpp_ext", "--prefix", tmp_path / "elsewhere").returncode == 0
    assert list(tmp_path.glob("elsewhere/**/amp_C/__init__.py")) and not list(tmp_path.glob("venv/**/amp_C"))


@pytest.mark.parametrize("arguments", [[], ["build_ext", "--inplace"], ["bdist_wheel"]])
def test_other_commands_are_refused_with_the_line_to_use(run, tmp_path, arguments):
    done = run("setup.py", *arguments)
    assert done.returncode == 1 and done.stderr.strip().endswith(f"-m pip install {tmp_path / 'apex'}")


def test_a_recipe_that_cuts_out_the_check_of_cuda_cuts_nothing():
    assert "check_cuda_torch_binary_vs_bare_metal" not in (ROOT / "setup.py").read_text()
