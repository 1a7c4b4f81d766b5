"""Checkpoints written by earlier releases open whole. Add a file for each new format, and never rewrite one.

`python tests/test_stored_formats.py VERSION [NAME...]` writes `data/checkpoints-VERSION.pt`, by default with all.
"""

import copy
import pickle
import sys
from pathlib import Path

import pytest
import torch

from apex import amp, fp16_utils, optimizers
from apex.contrib import optimizers as contrib
from support import assert_close
from support.amp import backward
from support.optimizers import OPTIMIZERS

DATA = Path(__file__).with_name("data")
SCALING = {"dynamic_loss_scale": True, "dynamic_loss_args": {"init_scale": 64.0}, "verbose": False}
WRAPPERS = {"general": fp16_utils.FP16_Optimizer, "flat": optimizers.FP16_Optimizer, "contrib": contrib.FP16_Optimizer}


def build(name):
    """The objects that have a state dict, and a function that takes one step."""
    model = torch.nn.ParameterList(torch.linspace(-1, 1, size) for size in (3, 4))
    if name == "amp-O2":
        optimizer = optimizers.FusedAdam(model.parameters(), lr=0.01)
        amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=64.0, verbosity=0)
        parts, run_backward = [model, optimizer, amp], lambda loss: backward(loss, optimizer)
    else:
        model[0].data = model[0].data.half()
        if name in WRAPPERS:
            optimizer = WRAPPERS[name](contrib.FusedAdam(model.parameters(), lr=0.01), **SCALING)
        else:
            optimizer = OPTIMIZERS[name].make(model.parameters())
        parts, run_backward = [model, optimizer], getattr(optimizer, "backward", torch.Tensor.backward)

    def step():
        optimizer.zero_grad()
        run_backward(sum((p.float() - 2).square().sum() for p in model))
        optimizer.step()
        return [p.detach().clone() for p in model]

    return parts, step


def stored():
    for file in sorted(DATA.glob("checkpoints-*.pt")):
        for name, entry in torch.load(file, weights_only=True).items():
            yield pytest.param(name, entry, id=f"{file.stem}-{name}")


@pytest.mark.parametrize(("name", "entry"), list(stored()))
def test_a_stored_run_goes_on_as_it_did(name, entry):
    parts, step = build(name)
    for part, state in zip(parts, entry["states"], strict=True):
        part.load_state_dict(state)
    for got, want in zip(step(), entry["after"], strict=True):
        assert_close(got, want)


def test_a_pickled_o2_model_keeps_its_casts():
    model = pickle.loads((DATA / "o2-model-1.pickle").read_bytes())
    assert (model.weight.dtype, model(torch.ones(2)).tolist()) == (torch.float16, [2.0])
    assert model.state_dict()["weight"].dtype == torch.float32


if __name__ == "__main__":
    entries = {}
    for name in sys.argv[2:] or ["amp-O2", *WRAPPERS, *OPTIMIZERS]:
        parts, step = build(name)
        step(), step()
        entries[name] = {"states": copy.deepcopy([part.state_dict() for part in parts]), "after": step()}
    with (DATA / f"checkpoints-{sys.argv[1]}.pt").open("xb") as file:
        torch.save(entries, file)
