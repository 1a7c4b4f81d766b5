import zipfile

import pytest

from support import ROOT, run_python

wheel = pytest.importorskip("hatchling.builders.wheel")


def test_the_wheel_is_pure_python_and_works_outside_the_checkout(tmp_path):
    (file,) = wheel.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    assert file.endswith("apex-1.0-py3-none-any.whl")
    with zipfile.ZipFile(file) as archive:
        archive.extractall(tmp_path / "site")
        metadata = archive.read("apex-1.0.dist-info/METADATA").decode().splitlines()
    assert [line for line in metadata if line.startswith("Requires-Dist") and "extra" not in line] == [
        "Requires-Dist: torch>=2.8.0a0",
        "Requires-Dist: tqdm>=4.60",
    ]
    shims = {folder.name for folder in (ROOT / "shims").iterdir()}
    assert {entry.name for entry in (tmp_path / "site").iterdir()} == {"apex", "apex-1.0.dist-info", *shims}
    done = run_python("-m", "apex", "doctor", cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"), APEX_BACKEND="torch")
    assert done.returncode == 0, done.stderr
    assert f"installed in {tmp_path / 'site' / 'apex'}" in done.stdout


def test_the_import_rules_cover_every_shim():
    rules = (ROOT / "pyproject.toml").read_text().partition("[tool.importlinter]")[2]
    assert [folder.name for folder in (ROOT / "shims").iterdir() if rules.count(f'"{folder.name}"') != 3] == []
