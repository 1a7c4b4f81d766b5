"""FusedAdam where a script had torch.optim.AdamW."""

import warnings

import pytest
import torch
from torch import nn

from apex.optimizers import FusedAdam, FusedLAMB, to_adamw_state_dict
from support import assert_close
from support.optimizers import copies, fill_grads, make_params


def train(optimizer, seeds):
    for seed in seeds:
        fill_grads(params := optimizer.param_groups[0]["params"], seed)
        optimizer.step()
    return params


@pytest.mark.parametrize("theirs", [torch.optim.AdamW, torch.optim.Adam])
@pytest.mark.parametrize("keywords", [{"maximize": True, "foreach": False}, {"maximize": False, "fused": True}])
def test_the_keywords_mean_what_they_do_in_pytorch(theirs, keywords, device):
    params, options = make_params(device), {"lr": 0.1, "weight_decay": 0.2, **keywords}
    reference = theirs([nn.Parameter(p) for p in copies(params)], **options)
    optimizer = FusedAdam(params, adam_w_mode=theirs is torch.optim.AdamW, **options)
    for got, want in zip(train(optimizer, range(3)), train(reference, range(3))):
        assert_close(got, want)
        assert_close(optimizer.state[got]["exp_avg"], reference.state[want]["exp_avg"])
        assert torch.equal(got.grad, want.grad)


def test_maximize_travels_in_checkpoints_both_ways():
    theirs = torch.optim.AdamW(make_params("cpu"), maximize=True)
    ours = FusedAdam([nn.Parameter(p) for p in copies(train(theirs, [0]))])
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(train(ours, [1]), train(theirs, [1]))
    assert to_adamw_state_dict(ours.state_dict())["param_groups"][0]["maximize"] is True
    with pytest.raises(RuntimeError, match="maximize"):
        FusedLAMB(make_params("cpu")).load_state_dict(theirs.state_dict())


def test_maximize_under_the_rule_of_2019(device):
    p = nn.Parameter(torch.ones(1, device=device))
    FusedAdam([p], lr=0.25, eps_inside_sqrt=False, maximize=True).step(grads=[torch.ones_like(p)])
    assert_close(p, torch.tensor([1.25]))


def test_max_grad_norm_says_that_it_selects_another_rule():
    with pytest.warns(UserWarning, match="rule of 2019.*pass clip_grad_norm") as caught:
        FusedAdam(make_params("cpu"), max_grad_norm=1.0)
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        FusedAdam(make_params("cpu"), max_grad_norm=1.0, eps_inside_sqrt=False)
