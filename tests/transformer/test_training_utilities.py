import logging
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from apex.transformer import layers, log_util, parallel_state
from apex.transformer._data import MegatronPretrainingRandomSampler, MegatronPretrainingSampler
from apex.transformer.microbatches import build_num_microbatches_calculator as calculator
from apex.transformer.pipeline_parallel import _timers, utils
from apex.transformer.pipeline_parallel.schedules.common import _get_params_for_weight_decay_optimization
from support.ranks import the_device
from support.transformer import check_on_ranks


@given(st.integers(1, 40), st.integers(0, 39), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_the_ranks_of_the_ordered_sampler_share_out_each_block(total, consumed, size, ranks, drop_last):
    consumed %= total
    samplers = [MegatronPretrainingSampler(total, consumed, size, rank, ranks, drop_last) for rank in range(ranks)]
    end = total - (total - consumed) % (size * ranks) * drop_last
    pieces = [list(range(start, min(start + size, end))) for start in range(consumed, end, size)]
    assert [list(sampler) for sampler in samplers] == [pieces[rank::ranks] for rank in range(ranks)]


@given(st.integers(12, 60), st.integers(1, 4), st.integers(1, 3), st.integers(0, 14))
def test_the_random_sampler_covers_an_epoch_and_resumes(total, size, ranks, skipped):
    def batches(consumed, rank):
        return list(MegatronPretrainingRandomSampler(total, consumed, size, rank, ranks))

    steps = total // (size * ranks)
    everything = [index for rank in range(ranks) for batch in batches(0, rank) for index in batch]
    assert sorted(everything) == list(range(steps * size * ranks))
    assert batches(skipped % steps * size * ranks, ranks - 1) == batches(0, ranks - 1)[skipped % steps :]


@pytest.mark.parametrize("rank", [0, 1])
def test_the_random_sampler_goes_on_when_a_batch_straddles_two_epochs(rank):
    def sampler(consumed, size):
        return MegatronPretrainingRandomSampler(24, consumed, size, rank, 2)

    first, second = ([index for (index,) in sampler(consumed, 1)] for consumed in (0, 24))
    grown = sampler(8, 3)  # after two batches of 2 on each rank
    assert list(grown) == [first[4:7], first[7:10]]
    assert list(grown) == [first[10:] + second[:1], second[1:4], second[4:7], second[7:10]]
    assert (grown.consumed_samples, grown.epoch) == (44, 1)
    assert list(sampler(26, 3)) == [second[1:4], second[4:7], second[7:10]]


@pytest.mark.parametrize("kind", [MegatronPretrainingSampler, MegatronPretrainingRandomSampler])
def test_a_new_batch_size_holds_from_the_next_batch(kind):
    sampler = kind(24, 0, 2, 1, 2)
    batches = iter(sampler)
    first = next(batches)
    sampler.local_minibatch_size = 3
    assert len(second := next(batches)) == 3 and not set(first) & set(second)
    for arguments in ((0, 0, 1, 0, 1), (4, -1, 1, 0, 1), (4, 0, 0, 0, 1), (4, 0, 1, 2, 2)):
        with pytest.raises(AssertionError):
            kind(*arguments)


def test_ramps():
    assert calculator(0, ["8", "4", "100"], 8, 2, 1).get() == calculator(0, [2, 2, 0], 8, 2, 1).get() == 4
    ramp = calculator(0, [4, 2, 20], 8, 4, 1)
    with pytest.raises(AssertionError, match=r"\(6\).*\(4\)"):
        ramp.update(10, True)
    assert ramp.get_current_global_batch_size() == 4
    ramp.update(10, False)
    assert (ramp.get_current_global_batch_size(), ramp.get()) == (6, 1)
    for bad in ([4, 3, 20], [12, 2, 20], [4, 0, 20], [4, 2, -1], [4, 2]):
        with pytest.raises(AssertionError):
            calculator(0, bad, 8, 2, 1)
    with pytest.raises(TypeError, match=r"data_parallel_size is 2\.0"):
        calculator(0, None, 8, 2, 4 / 2)


def test_callers_may_replace_the_calculator():
    with pytest.raises(AssertionError, match="setup_microbatch_calculator"):
        utils.get_num_microbatches()
    utils.setup_microbatch_calculator(0, [2, 2, 10], 4, 2, 1)
    with pytest.raises(AssertionError, match="already"):
        utils.setup_microbatch_calculator(0, None, 4, 2, 1)
    utils.update_num_microbatches(10)
    assert (utils.get_num_microbatches(), utils.get_current_global_batch_size()) == (2, 4)
    utils._GLOBAL_NUM_MICROBATCHES_CALCULATOR = calculator(0, None, 9, 3, 1)
    rows, nothing = utils.get_kth_microbatch((torch.arange(9), None), 2)
    assert (rows.tolist(), nothing) == ([6, 7, 8], None)
    assert all(utils.get_kth_microbatch(whole, 1) is whole for whole in (None, {"x": rows}, rows))


@given(st.lists(st.integers(0, 2), min_size=1, max_size=9), st.booleans(), st.booleans(), st.booleans())
def test_masks_and_positions(tokens, reset_positions, reset_mask, mask_loss):
    data = torch.tensor([tokens, tokens])
    hidden, counted, positions = utils.get_ltor_masks_and_position_ids(data, 0, reset_positions, reset_mask, mask_loss)
    documents = [tokens[:at].count(0) for at in range(len(tokens))]
    places = list(enumerate(documents))
    assert hidden.tolist() == [[[[j > i or (reset_mask and a != b) for j, b in places] for i, a in places]]] * (
        1 + reset_mask
    )
    assert counted.tolist() == [[float(not (mask_loss and token == 0)) for token in tokens]] * 2
    assert positions.tolist() == [[at - reset_positions * documents.index(document) for at, document in places]] * 2


def averages_and_printing(rank):
    parallel_state.initialize_model_parallel(2)
    losses = [
        torch.tensor(value, dtype=torch.float16, device=the_device(), requires_grad=True) for value in (rank, 6e4)
    ]
    means = utils.average_losses_across_data_parallel_group(losses)
    assert (means.tolist(), means.dtype, means.requires_grad) == ([rank % 2 + 1, 6e4], torch.float16, False)
    with mock.patch("builtins.print") as printed:
        utils.print_rank_0("first")
        utils.print_rank_last("last")
        utils.report_memory("now")
    return [call.args[0].partition(" | ")[0] for call in printed.call_args_list]


def test_helpers_on_several_ranks():
    want = [["first", "[Rank 0] now memory (MB)"], ["[Rank 1] now memory (MB)"], [], ["last"]]
    assert check_on_ranks(4, averages_and_printing) == want


def test_timers_on_a_mock_clock(monkeypatch, capsys):
    clock, writer = mock.Mock(return_value=0.0), mock.Mock()
    monkeypatch.setattr(_timers, "time", mock.Mock(perf_counter=clock))
    utils._set_timers()
    timers = utils.get_timers()
    timers("step").start()
    clock.return_value = 3.0
    timers.write(["step"], writer, 7, normalizer=2.0)
    writer.add_scalar.assert_called_once_with("step-time", 1.5, 7)
    with pytest.raises(AssertionError, match="running already"):
        timers("step").start()
    clock.return_value = 4.0
    timers("step").stop()
    with pytest.raises(KeyError, match="no timer named 'stop'"):
        timers.log(["step", "stop"])
    timers.log(["step"])
    assert (capsys.readouterr().out, timers("step").elapsed()) == ("time (ms) | step: 4000.00\n", 0)


def test_weight_decay_groups_hold_each_parameter_once():
    linear, norm = nn.Linear(2, 2), layers.MixedFusedLayerNorm(2)
    decayed, exempt = _get_params_for_weight_decay_optimization([nn.Sequential(linear, norm), linear])
    assert decayed == {"params": [linear.weight]}
    assert exempt == {"params": [linear.bias, norm.weight, norm.bias], "weight_decay": 0.0}


def test_loggers(monkeypatch):
    monkeypatch.setattr(root := logging.getLogger("apex"), "level", root.level)
    log_util.set_logging_level(logging.DEBUG)
    logger = log_util.get_transformer_logger("apex.transformer.module")
    assert (logger.name, logger.getEffectiveLevel()) == ("apex.transformer", logging.DEBUG)
