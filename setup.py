"""Lets the install commands of NVIDIA Apex work. The project itself is described in pyproject.toml."""

import argparse
import importlib.util
import shlex
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# What setuptools' backend asks of this file. It adds pip's --config-settings, which hold Apex's build flags.
BACKEND_COMMANDS = ("egg_info", "dist_info", "bdist_wheel", "editable_wheel", "sdist")
BACKEND_OPTIONS = ("--dist-dir", "--dist-info-dir", "--output-dir", "--egg-base", "--formats")


def install(arguments: list[str]) -> int:
    """`python setup.py install` and `develop`, as calls of pip."""
    pip = [sys.executable, "-m", "pip", "install"]
    if not {"install", "develop"} & set(arguments):
        sys.exit(f"setup.py only takes install and develop. Run: {shlex.join([*pip, str(ROOT)])}")
    print("apex has nothing to compile, so build flags are not needed. Installing with pip.", flush=True)
    pip += kept_options(arguments, ("--prefix", "--root"), "--user")
    if setuptools_version() >= (70, 1):  # it makes wheels by itself, so no network is needed
        pip.append("--no-build-isolation")
    return subprocess.call([*pip, *["--editable"] * ("develop" in arguments), str(ROOT)])


def build(arguments: list[str], scratch: str) -> None:
    """Works in `scratch`: in the checkout, files of an earlier build would get into the wheel."""
    # An older one installs an empty package named UNKNOWN, or cannot make wheels.
    if setuptools_version() < ((64,) if importlib.util.find_spec("wheel") else (70, 1)):
        sys.exit(f"apex needs a newer setuptools. Run: {sys.executable} -m pip install -U pip setuptools")
    from setuptools import find_packages, setup
    from setuptools.command.build_py import build_py

    class BuildPy(build_py):
        def run(self) -> None:
            super().run()
            if self.editable_mode:
                site = Path(self.get_finalized_command("install").install_lib)
                (site / "apex_shims.pth").write_text(f"{ROOT / 'shims'}\n", encoding="utf-8")

    command = next(word for word in arguments if word in BACKEND_COMMANDS)
    # Told of two folders, an editable install is an import hook, which loses to a clone named apex. A path does not.
    shims = [] if command == "editable_wheel" else find_packages("shims")
    setup(
        script_args=[command, *kept_options(arguments, BACKEND_OPTIONS, "--keep-egg-info")],
        license="BSD-3-Clause",  # no spelling of it in pyproject.toml suits both old and new setuptools
        packages=find_packages("src") + shims,
        package_dir={"": "src"} | {name: f"shims/{name}" for name in shims},
        cmdclass={"build_py": BuildPy},
        options={"build": {"build_base": scratch}, "egg_info": {"egg_base": scratch}},
    )


def kept_options(arguments: list[str], with_value: tuple[str, ...], switch: str) -> list[str]:
    """These options among `arguments`, and no others."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in with_value:
        parser.add_argument(name, dest=name)
    given = vars(parser.parse_known_args(arguments)[0])
    return [f"{name}={value}" for name, value in given.items() if value] + [switch] * (switch in arguments)


def setuptools_version() -> tuple[int, ...]:
    """() if there is none."""
    found = next(iter(metadata.distributions(name="setuptools")), None)
    return tuple(map(int, found.version.split(".")[:2])) if found else ()


if __name__ == "__main__":
    if "setuptools.build_meta" not in sys.modules:
        sys.exit(install(sys.argv[1:]))
    with tempfile.TemporaryDirectory() as folder:
        build(sys.argv[1:], folder)
