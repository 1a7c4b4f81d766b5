"""Helpers for tests of amp."""

import torch
from torch import nn

from apex import amp
from apex._mixed_precision import reports
from apex.amp import _casts, _functions


def forget_amp():
    """Undo all that amp did to this process."""
    reports.deliver()
    _casts.turn_off()
    _functions._registered.clear()
    vars(amp._amp_state).clear()
    amp._amp_state.__init__()


def backward(loss, optimizers, **options):
    with amp.scale_loss(loss, optimizers, **options) as scaled:
        scaled.backward()


def make_model(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)).to(device)


def loss_of(model, seed=0):
    p = next(model.parameters())
    x = torch.randn(5, 6, generator=torch.Generator(p.device).manual_seed(seed), device=p.device)
    return model(x).float().square().mean() / 16


def train(model, optimizer, seeds, overflow=()):
    for seed in seeds:
        optimizer.zero_grad()
        backward(loss_of(model, seed) * (float("inf") if seed in overflow else 1.0), optimizer)
        optimizer.step()
    return [p.detach().clone() for p in (*amp.master_params(optimizer), *model.parameters())]
