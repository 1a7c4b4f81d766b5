from pathlib import Path

import pytest

from api_check import problem


@pytest.mark.parametrize("file", sorted(Path(__file__).with_name("api").glob("*.txt")), ids=lambda file: file.stem)
def test_every_name_imports_with_its_signature(file):
    lines = [line.partition("#")[0].strip() for line in file.read_text().splitlines()]
    problems = {line: problem(line) for line in lines if line}
    assert problems
    assert {line: why for line, why in problems.items() if why} == {}
