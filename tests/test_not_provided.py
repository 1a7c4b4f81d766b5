"""What we leave out is absent as any other name is, and says why."""

import importlib
import importlib.util
import sys

import pytest

from apex._runtime.not_provided import OMISSIONS
from support import ROOT

# Each name, with something in the place of its stars.
CASES = [pytest.param(n.replace("*", "x"), omission, id=n) for omission in OMISSIONS for n in omission.names.split()]


def test_the_docs_have_the_same_table():
    section = (ROOT / "docs" / "reference" / "modules.md").read_text().partition("## Not provided")[2]
    table = next(paragraph for paragraph in section.split("\n\n") if paragraph.startswith("|"))
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]
    assert rows == [[", ".join(f"`{name}`" for name in names.split()), *rest] for names, *rest in OMISSIONS]


@pytest.mark.parametrize(("name", "omission"), CASES)
def test_each_way_of_importing_says_why_and_a_probe_finds_nothing(name, omission):
    assert importlib.util.find_spec(name) is None
    package, _, last = name.rpartition(".")
    attempts = [(importlib.import_module, [name], name), (__import__, [name], name)]
    if package:
        attempts.append((__import__, [package, None, None, [last]], package))
        assert not hasattr(sys.modules[package], last)
    for attempt, arguments, blamed in attempts:
        with pytest.raises(ImportError) as caught:
            attempt(*arguments)
        assert (caught.type, caught.value.name) == (ModuleNotFoundError if blamed == name else ImportError, blamed)
        assert str(caught.value).endswith(f"{omission.reason}. Use {omission.instead}.")
    assert name not in sys.modules


def test_as_callers_write_it():
    with pytest.raises(ModuleNotFoundError, match="several linked GPUs"):
        import apex.contrib.nccl_allocator as nccl_allocator
    with pytest.raises(ImportError, match="several linked GPUs"):
        from apex.contrib import nccl_allocator  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match="Inductor"):
        from apex.contrib.torchsched.config import debug  # noqa: F401
    with pytest.raises(ImportError, match="Megatron's command line"):
        from apex.transformer.testing.commons import initialize_distributed  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'apex\.contrib\.other'$"):
        import apex.contrib.other  # noqa: F401


def test_a_module_of_the_user_s_own_is_still_found(tmp_path, monkeypatch):
    (tmp_path / "focal_loss_cuda.py").write_text("OWNER = 'user'")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert importlib.import_module("focal_loss_cuda").OWNER == "user"
    del sys.modules["focal_loss_cuda"]
