"""Whole objects that earlier releases pickled open, and go on as the originals did. Only public names are used here.

`python tests/write_pickles.py VERSION` writes `data/pickles-VERSION.pickle.gz`. Never rewrite one.
"""

import gzip
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from apex import amp
from apex.optimizers import FusedAdam
from apex.transformer import parallel_state
from support import assert_close

DATA = Path(__file__).with_name("data")
FILES = {file.name: pickle.loads(gzip.decompress(file.read_bytes())) for file in sorted(DATA.glob("pickles-*.gz"))}


def stored(kind):
    entries = {f"{file.partition('.')[0]}-{name}": e for file in FILES for name, e in FILES[file][kind].items()}
    return pytest.mark.parametrize("entry", entries.values(), ids=entries)


def pattern(shape, seed):
    """Sixteenths up to 3/8: exact in every dtype, and finite in float16 at a scale of 65536."""
    return ((torch.arange(torch.Size(shape).numel()) * (seed % 5 + 2) + seed) % 13 - 6).view(shape) / 16


def backward(model, optimizer, seed, factor=1.0, **options):
    """Gives gradients that are exact on any machine, and returns the loss scale that they were computed at."""
    loss = factor * sum((p.float() * pattern(p.shape, seed + i)).sum() for i, p in enumerate(model.parameters()))
    loss.retain_grad()
    if hasattr(optimizer, "backward"):
        optimizer.backward(loss)
    elif hasattr(optimizer, "scale_loss"):
        with optimizer.scale_loss(loss) as scaled:
            scaled.backward()
    elif hasattr(amp._amp_state, "opt_properties"):
        with amp.scale_loss(loss, optimizer, **options) as scaled:
            scaled.backward()
    else:
        loss.backward()
    return loss.grad


def masters_of(optimizer):
    if getattr(optimizer, "master_weights", False):
        return [p for group in optimizer.param_groups_master for p in group["params"]]
    groups = getattr(optimizer, "param_groups_full_precision", [])
    return [*amp.master_params(optimizer), *(p for group in groups for p in group["params"] if p is not None)]


def train(model, optimizer, seeds=(10, 11)):
    """The scale, the weights and the masters of each step."""
    seen = {}
    for seed in seeds:
        seen[f"scale {seed}"] = backward(model, optimizer, seed)
        optimizer.step()
        optimizer.zero_grad()
        for kind, tensors in (("weight", model.parameters()), ("master", masters_of(optimizer))):
            seen |= {f"{kind} {index} after {seed}": p.detach().clone() for index, p in enumerate(tensors)}
    return seen


def predict(model):
    return model(pattern((3, 4), 0)).detach()


def call(layer, inputs):
    """Its outputs in training and then in evaluation, and the state that it is left in."""
    seen = {}
    for is_training in (True, False):
        outputs = layer.train(is_training)(*inputs)
        seen[f"output, training={is_training}"] = (outputs[0] if isinstance(outputs, tuple) else outputs).detach()
    return seen | {name: tensor.clone() for name, tensor in layer.state_dict().items()}


def assert_same(got, want):
    assert {name: tensor.dtype for name, tensor in got.items()} == {name: tensor.dtype for name, tensor in want.items()}
    for name, tensor in got.items():
        # Remainders and rounding noise show only in the last bit of a bfloat16 weight, so that bit counts.
        assert_close(tensor, want[name], dtype=torch.float16 if tensor.dtype == torch.float16 else torch.float32)


@stored("runs")
def test_a_pickled_model_and_optimizer_train_on_as_they_did(entry):
    model, optimizer = pickle.loads(entry["pickle"])
    if entry["amp"]:  # its settings and scale belong to the process, not to either object
        amp.initialize(nn.Linear(1, 1), verbosity=0, **entry["amp"])
        amp.load_state_dict(entry["amp_state"])
        output = predict(model)
        assert output.dtype == entry["output"].dtype
        assert_close(output, entry["output"], roundings=2, dtype=entry["amp"].get("cast_model_type", torch.float16))
    for p, grad in zip(model.parameters(), entry["grads"]):  # PyTorch pickles no gradients
        p.grad = grad.clone()
    assert_same(train(model, optimizer), entry["after"])
    assert amp.state_dict() == entry["amp_state_after"]


@stored("layers")
def test_a_pickled_layer_computes_what_it_did(entry, one_rank):
    parallel_state.initialize_model_parallel()
    assert_same(call(pickle.loads(entry["pickle"]), entry["inputs"]), entry["after"])


def bfloat16_run():
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)).bfloat16()
    return model, FusedAdam(model.parameters(), lr=0.01, master_weights=True)


def load_distributed_checkpoint(folder, model, optimizer):
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    state = saved["optimizer"]["state"]
    for group in saved["optimizer"]["param_groups"]:  # the upgrade step of docs/reference/optimizers.md
        group["master_params"] = [state.get(name, {}).pop("master_param", None) for name in group["params"]]
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@stored("folders")
def test_a_distributed_checkpoint_trains_on_as_it_did(entry, tmp_path):
    for name, content in entry["files"].items():
        (tmp_path / name).write_bytes(content)
    model, optimizer = bfloat16_run()
    load_distributed_checkpoint(tmp_path, model, optimizer)
    assert_same(train(model, optimizer), entry["after"])
