from pathlib import Path

import pytest
import torch
from torch import nn

from apex.contrib.sparsity import ASP
from support.sparsity import DEVICES, is_two_of_four, mask_of, mlp, register

DATA = Path(__file__).parents[2] / "data"


class MyLinear(nn.Linear):
    pass


def test_subclasses_conv3d_and_the_size_rule_in_any_dtype():
    model = nn.ModuleList([MyLinear(16, 8), nn.Conv3d(16, 8, 2), nn.Linear(8, 8)]).bfloat16()
    register(model, whitelist=(whitelist := [MyLinear, nn.Conv3d, nn.Linear]), allow_permutation=False)
    ASP.compute_sparse_masks()
    assert [is_two_of_four(layer.weight) for layer in model] == [True, True, False]
    assert len(whitelist) == 3


def test_a_dotted_name_gets_its_buffer_on_the_matched_module():
    register(model := mlp(), whitelist=[], custom_layer_dict={nn.Sequential: ["2.weight"]})
    ASP.compute_sparse_masks()
    assert torch.equal(model.state_dict()["__weight_mma_mask"], model[2].weight != 0)


@pytest.mark.parametrize("where", DEVICES)
def test_the_model_may_move_after_init(where):
    register(model := mlp(), allow_recompute_mask=True, allow_permutation=False)
    dense = model.to(where, torch.float64)[2].weight.clone()
    ASP.compute_sparse_masks()
    assert is_two_of_four(model[2].weight)
    ASP.restore_pruned_weights()
    assert torch.equal(model[2].weight, dense)


def test_a_shared_weight_has_one_mask_and_is_restored_once():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model[1].weight = model[0].weight
    dense = model[0].weight.clone()
    register(model, mask_calculator=lambda w: torch.rand_like(w) < 0.5, allow_recompute_mask=True)
    for _ in range(2):
        ASP.compute_sparse_masks()
    assert torch.equal(mask_of(model[0]), mask_of(model[1]))
    ASP.restore_pruned_weights()
    assert torch.equal(model[0].weight, dense)


def test_a_failing_calculator_changes_nothing():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 8))
    answers = iter([torch.rand(16, 16) < 0.5, torch.rand(8, 16) < 0.5, torch.rand(16, 16) < 0.5, torch.ones(16)])
    register(model, mask_calculator=lambda w: next(answers), allow_recompute_mask=True, allow_permutation=False)
    ASP.compute_sparse_masks()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"returned shape \(16,\) for 1.weight"):
        ASP.compute_sparse_masks()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_sparsity_is_enabled_at_any_density_but_not_for_a_mix():
    assert ASP.is_sparsity_enabled() is False
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 8))
    register(model, mask_calculator=lambda w: w.abs() > 0.05, allow_permutation=False)
    ASP.compute_sparse_masks()
    assert ASP.is_sparsity_enabled() is True
    mask_of(model[1]).fill_(True)
    with pytest.raises(AssertionError, match=r"full: 1\.weight"):
        ASP.is_sparsity_enabled()


def test_reset_frees_the_optimizer_and_keeps_the_masks():
    model = mlp()
    ASP.prune_trained_model(model, optimizer := torch.optim.SGD(model.parameters(), lr=1.0))
    ASP.reset()
    assert ASP.already_init_asp_model() is False
    model(torch.ones(6)).sum().backward()
    optimizer.step()
    assert model[2].weight.all()
    register(model, optimizer)
    optimizer.step()
    assert is_two_of_four(model[2].weight)


@pytest.mark.parametrize(("verbosity", "lines"), [(0, 0), (1, 0), (2, 2), (3, 3)])
def test_verbosity(verbosity, lines, capsys):
    register(mlp(), verbosity=verbosity, allow_permutation=False)
    ASP.compute_sparse_masks()
    assert len(capsys.readouterr().out.splitlines()) == lines


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"whitelist": [nn.Linear, nn.GRU]}, ValueError, "custom_layer_dict"),
        ({"whitelist": nn.Linear}, TypeError, "whitelist is"),
        ({"custom_layer_dict": [nn.GRU]}, TypeError, "custom_layer_dict is"),
        ({"mask_calculator": "m4n2"}, ValueError, "no mask pattern"),
        ({"mask_calculator": 3}, TypeError, "mask_calculator"),
        ({"disallowed_layer_names": "2"}, TypeError, "not the string"),
        ({"custom_layer_dict": {nn.Linear: ["weight", "kernel"]}}, ValueError, "0.kernel"),
        ({"example_inputs": {"x": 1}}, TypeError, "example_inputs"),
    ],
)
def test_bad_arguments_leave_no_trace(options, error, message):
    with pytest.raises(error, match=message):
        register(model := mlp(), **options)
    assert not ASP.already_init_asp_model()
    assert not list(model.buffers())


def test_a_bad_optimizer_leaves_no_trace():
    with pytest.raises(TypeError, match="no step method"):
        ASP.prune_trained_model(mlp(), None)
    assert not ASP.already_init_asp_model()


def test_a_name_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match=r"match no module: \['head'\]"):
        register(mlp(), disallowed_layer_names=["head"])


def test_the_first_checkpoint_format_resumes():
    saved = torch.load(DATA / "pruned-1.pt", weights_only=True)
    register(model := mlp(), allow_recompute_mask=True)
    model.load_state_dict(saved["model"])
    assert ASP.is_sparsity_enabled()
    ASP.restore_pruned_weights()
    torch.testing.assert_close(model(torch.ones(6)), saved["dense output"])


def test_stored_values_stay_out_of_ddps_broadcasts(gpu, tmp_path):
    from support.ranks import join

    join(tmp_path, backend="nccl")
    register(model := mlp(gpu), allow_recompute_mask=True)
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped(torch.ones(6, device=gpu)).sum().backward()
    assert [buffer.device for buffer in wrapped.modules_buffers] == [gpu]
