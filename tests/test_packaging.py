import zipfile

from support import ROOT, run_python


def test_the_wheel_is_pure_python_and_works_outside_the_checkout(tmp_path):
    done = run_python("-c", f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})", cwd=ROOT)
    assert done.returncode == 0, done.stderr
    file = tmp_path / "apex-1.0-py3-none-any.whl"
    with zipfile.ZipFile(file) as archive:
        archive.extractall(tmp_path / "site")
        metadata = archive.read("apex-1.0.dist-info/METADATA").decode().splitlines()
        packed = {name for name in archive.namelist() if not name.startswith("apex-1.0.dist-info/")}
    files = [file.relative_to(ROOT / top) for top in ("src", "shims") for file in (ROOT / top).rglob("*.*")]
    assert packed == {file.as_posix() for file in files if file.suffix != ".pyc"}
    assert "License: BSD-3-Clause" in metadata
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
