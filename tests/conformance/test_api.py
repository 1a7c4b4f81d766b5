import json
from pathlib import Path

import pytest

from support import run_python

FILES = sorted(Path(__file__).with_name("api").glob("*.txt"))
CHECK = """
import json, pathlib
from api_check import problem

lines = [line.partition("#")[0].strip() for file in pathlib.Path("api").glob("*.txt") for line in file.open()]
print(json.dumps({line: problem(line) for line in lines if line}))
"""


@pytest.fixture(scope="module")
def problems():
    """From another process, since PyTorch's test classes freeze `torch.backends` and replace Hypothesis's profile."""
    done = run_python("-c", CHECK, cwd=Path(__file__).parent)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_every_name_imports_with_its_signature(file, problems):
    lines = list(filter(None, (line.partition("#")[0].strip() for line in file.read_text().splitlines())))
    assert lines
    assert {line: problems[line] for line in lines if problems[line]} == {}
