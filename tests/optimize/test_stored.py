"""What was stored of an optimized model and its optimizers opens whole. Running this file writes the first format."""

import copy
import gzip
import pickle

import torch
from torch import nn

import apex
from support import ROOT
from support.optimize import fused

FILE = ROOT / "tests/data/optimize-1.pickle.gz"


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))
    kinds = torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop
    optimizers = [kind(model[index].parameters(), lr=0.01) for kind, index in zip(kinds, (0, 1, 3))]
    apex.optimize(model, optimizers, precision="bf16", skip="add_norm")
    apex.optimize(model, optimizers[1], moments="bf16", clip_grad_norm=1.0)
    return model, optimizers


def step(model, optimizers):
    for p in model.parameters():
        p.grad = torch.linspace(-1, 2, p.numel()).view_as(p).to(p)
    for optimizer in optimizers:
        optimizer.step()
    return apex.float32_state_dict(model, optimizers)


def test_the_pickle_and_the_state_dicts_carry_on():
    (model, optimizers), states, after = pickle.loads(gzip.decompress(FILE.read_bytes()))
    fresh, its = build()
    for part, state in zip((fresh, *its), states, strict=True):
        part.load_state_dict(copy.deepcopy(state))
    torch.testing.assert_close(step(fresh, its), after)
    torch.testing.assert_close(step(model, optimizers), after)
    assert model(torch.randn(3, 4)).dtype == torch.bfloat16 and set(fused(model)) == {"norm", "mlp"}


if __name__ == "__main__":
    step(*(run := build()))
    before = pickle.loads(pickle.dumps((run, [part.state_dict() for part in (run[0], *run[1])])))
    FILE.write_bytes(gzip.compress(pickle.dumps((*before, step(*run)))))
