import itertools

import pytest
import torch

from apex._runtime import signatures


@pytest.fixture
def numbered():
    """Gives each signature a number of its own."""
    numbers = itertools.count()
    return signatures.remembered(lambda *_: next(numbers))


def test_all_that_a_kernel_depends_on_tells_calls_apart(numbered):
    x = torch.ones(4, 4)
    others = [
        x + 1,
        x.t(),
        x.half(),
        x[:2],
        torch.ones(17)[1:].view(4, 4),
        x.to("meta"),
        torch.nn.Parameter(x),
        None,
        1,
    ]
    calls = [(x, other, 1) for other in others] + [(x, x + 1, value) for value in (2, 1.0, True, (1,))]
    assert [numbered(*call) for call in calls * 2] == [*range(len(calls))] * 2
    assert numbered(x * 3, x * 5, 1) == 0


def test_what_has_no_signature_is_never_remembered(numbered):
    class Subclass(torch.Tensor):
        pass

    x = torch.ones(2)
    calls = [(x, x), (x, [1]), (x.as_subclass(Subclass),), (x.to_sparse(),), (1,)]
    assert [numbered(*call) for call in calls * 2] == [*range(2 * len(calls))]
    assert numbered.size == 0


def test_an_error_is_raised_at_every_call():
    function = signatures.remembered(lambda x: x.view(3))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="invalid"):
            function(torch.ones(2))


@pytest.mark.parametrize("varying", [0, 1])
def test_memory_stays_bounded(numbered, varying):
    for size in range(signatures.MOST_SIGNATURES + 5):
        numbered(*[torch.ones(size if position == varying else 1) for position in range(2)])
    assert 0 < sum(map(len, numbered._results.values())) == numbered.size <= signatures.MOST_SIGNATURES
