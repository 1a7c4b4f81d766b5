import os

import pytest

from benchmarks.harness import turns
from benchmarks.harness.turns import TURN, Job, in_turns


def timed(name):
    yield f"{name} starts"
    yield f"{name} is ready"
    yield TURN
    yield f"{name} times"
    yield f"{name} ends"


def dies():
    yield TURN
    os._exit(1)


def test_turns_come_in_order_once_all_are_ready_and_a_death_stops_no_other(monkeypatch):
    monkeypatch.setattr(turns, "_card_gib", lambda: 3 * turns.PROCESS_GIB + 10)
    seen = []
    with pytest.raises(RuntimeError, match=r"1 of 3 processes failed.*dies"):
        seen.extend(in_turns([Job(timed, ("a",), gib=6), Job(dies, ()), Job(timed, ("b",), gib=6)]))
    assert seen[:4] == ["a starts", "a is ready", "b starts", "b is ready"]  # the card has no room for both
    assert seen[4:] == ["a times", "a ends", "b times", "b ends"]
