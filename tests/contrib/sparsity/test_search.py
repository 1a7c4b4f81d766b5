import itertools
import random
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.contrib.sparsity import _progress
from apex.contrib.sparsity.permutation_lib import Permutation
from apex.contrib.sparsity.permutation_search_kernels import accelerated_search_for_good_permutation as search
from apex.contrib.sparsity.permutation_search_kernels import sum_after_2_to_4
from apex.contrib.sparsity.permutation_search_kernels.channel_swap import Channel_Swap
from apex.contrib.sparsity.permutation_search_kernels.exhaustive_search import Exhaustive_Search
from support.sparsity import DEVICES

PUBLISHED = np.random.RandomState(1).rand(128, 64)
PROGRESSIVE = {"strategy": "progressive channel swap"}


def kept(matrix):
    return float(matrix.double().abs().reshape(-1, 4).topk(2).values.sum())


def optimum_of_eight(matrix):
    halves = itertools.combinations(range(8), 4)
    return max(kept(matrix[:, [*half, *(c for c in range(8) if c not in half)]]) for half in halves)


def test_the_objective_on_the_published_matrix():
    assert sum_after_2_to_4(PUBLISHED) == pytest.approx(2852.377, abs=1e-3)
    assert sum_after_2_to_4(-PUBLISHED[::-1, ::-1]) == pytest.approx(2852.377, abs=1e-3)


@pytest.mark.parametrize(
    ("function", "arguments", "published"),
    [(Channel_Swap, (0,), 2913.352), (Exhaustive_Search, (8,), 2919.757), (Exhaustive_Search, (8, 100), 2919.935)],
)
def test_keeps_at_least_the_published_magnitude(function, arguments, published):
    permuted, _, order = function(PUBLISHED, *arguments)
    assert np.array_equal(permuted, PUBLISHED[:, order])
    assert sorted(order) == list(range(64))
    assert kept(torch.from_numpy(permuted)) >= published


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    "options", [{"escape_attempts": 3}, {"stripe_group_size": 12, "escape_attempts": 1}, PROGRESSIVE]
)
@pytest.mark.parametrize("stripes", [2, 4, 5])
def test_ends_where_no_pair_of_stripes_can_gain(where, options, stripes):
    matrix = torch.randn(7, 4 * stripes)
    order = torch.tensor(search(matrix.to(where), options))
    assert sorted(order.tolist()) == list(range(4 * stripes))
    for pair in itertools.combinations(order.view(-1, 4), 2):
        assert kept(matrix[:, torch.cat(pair)]) == pytest.approx(optimum_of_eight(matrix[:, torch.cat(pair)]), rel=2e-6)


def test_escapes_that_run_together_end_in_a_better_local_optimum():
    matrix = torch.randn(8, 256)
    plain, order = (search(matrix, {"escape_attempts": escapes}) for escapes in (0, 40))
    assert sorted(order) == list(range(256))
    assert kept(matrix[:, order]) > kept(matrix[:, plain])
    assert search(matrix[:, order], {"escape_attempts": 0}) == list(range(256))


@given(rows=st.integers(0, 5), columns=st.integers(0, 22), levels=st.sampled_from([1, 2, 1000]))
def test_never_loses_and_changes_nothing_without_a_gain(rows, columns, levels):
    matrix = torch.randint(levels, (rows, columns)).half()
    order = search(matrix, {"escape_attempts": 2})
    assert sorted(order) == list(range(columns))
    assert order == sorted(order) or sum_after_2_to_4(matrix[:, order]) > sum_after_2_to_4(matrix)


def test_labels_follow_their_columns():
    _, _, order = Exhaustive_Search(PUBLISHED[:5, :12])
    assert Exhaustive_Search(PUBLISHED[:5, :12], permutation=range(100, 112))[2] == [100 + c for c in order]


def test_has_a_seed_of_its_own():
    matrix, options = torch.randn(16, 48), {"escape_attempts": 15}
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    first = search(matrix, options)
    assert search(matrix, options) == first
    Permutation.set_identical_seed(2)
    assert search(matrix, options) != first
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before[1:]


@pytest.mark.parametrize("options", [{"strategy": "user defined"}, {**PROGRESSIVE, "progressive_search_time_limit": 0}])
def test_searches_that_do_nothing(options):
    assert search(torch.randn(4, 16), options) == list(range(16))


def test_only_a_long_search_shows_progress(monkeypatch, capsys):
    for patience, verbosity, is_shown in [(float("inf"), 1, False), (0, 0, False), (0, 1, True)]:
        monkeypatch.setattr(_progress, "_PATIENCE", patience)
        search(torch.randn(4, 16), {"escape_attempts": 1}, verbosity)
        assert ("100%" in capsys.readouterr().err) == is_shown


def test_progress_names_the_part_and_stops_where_the_work_failed(monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_PATIENCE", 0)
    monkeypatch.setattr(_progress, "_PAUSE", 0)
    monkeypatch.setattr("tqdm.tqdm.monitor", None)  # another library may have started one
    with pytest.raises(KeyError), _progress.Progress(True) as progress:
        progress.begin_part(0.5, 0.2, "layer.weight")
        progress(0.5)
        assert progress.monitor is None
        raise KeyError
    assert re.search(r" 60% \d+ s layer.weight *\n$", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (torch.ones(8), {}, "must be 2-D"),
        (torch.full((2, 8), torch.nan), {}, "not finite"),
        (torch.ones(2, 8), {"strategy": "best"}, "strategy is 'best'"),
        (torch.ones(2, 8), {"stripe_group_size": 6}, "multiple of 4"),
        (torch.ones(2, 8), {"escape_attempts": -1}, "escape_attempts"),
        (torch.ones(2, 32), {"stripe_group_size": 32}, "too many"),
        (torch.ones(2, 4096), {"stripe_group_size": 12}, "too many"),
    ],
)
def test_bad_input(matrix, options, message):
    with pytest.raises(ValueError, match=message):
        search(matrix, options)
