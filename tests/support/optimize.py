"""A model in plain PyTorch for `apex.optimize`, and its comparison with an untouched copy."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import apex
from support import assert_close

WORDS, WIDTH, HEADS = 50, 32, 4


class Norm(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.gain, self.tiny = nn.Parameter(torch.rand(width) + 0.5), 1e-5

    def forward(self, x):
        wide = x.float()
        return self.gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.tiny)).to(x.dtype)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(WIDTH, 48, False), nn.Linear(WIDTH, 48, False), nn.Linear(48, WIDTH, False)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.c(self.act(self.a(x)) * self.b(x))


def turn(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.between, self.mlp = Norm(), Norm(), Gated()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, cos, sin):
        batch, length, _ = x.shape
        normed = self.before(x)
        q, k, v = (f(normed).view(batch, length, HEADS, -1).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(turn(q, cos, sin), turn(k, cos, sin), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, WIDTH))
        return x + self.mlp(self.between(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.blocks = nn.Embedding(WORDS, WIDTH), nn.ModuleList([Block(), Block()])
        self.last, self.head = Norm(), nn.Linear(WIDTH, WORDS, bias=False)
        angles = torch.outer(torch.arange(64.0), 100 ** -torch.linspace(0, 1, WIDTH // HEADS // 2)).repeat(1, 2)
        self.register_buffer("angles", angles, persistent=False)

    def forward(self, tokens):
        x, angles = self.words(tokens), self.angles[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x, angles.cos(), angles.sin())
        return F.cross_entropy(self.head(self.last(x)).flatten(0, 1).float(), tokens.roll(-1, 1).flatten())


def tokens(batch=3, length=7, device="cpu"):
    return torch.randint(WORDS, (batch, length), device=device)


def pair(model, **options):
    """An optimized copy, and the model."""
    return apex.optimize(copy.deepcopy(model), **options), model


def outcome(model, run):
    """The result, and the gradients of a fixed sum of it."""
    model.zero_grad()
    torch.manual_seed(1)
    result = run(model)
    (result * torch.linspace(1, 2, result.numel(), device=result.device).view(result.shape)).sum().backward()
    return result, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(ours, plain, run):
    """Each side rounds some dozens of times. Gradients are judged together, since some are zero but for rounding."""
    (got, got_grads), (want, want_grads) = outcome(ours, run), outcome(plain, run)
    assert got.dtype == want.dtype and got_grads.keys() == want_grads.keys()
    assert_close(got, want, roundings=4)
    if want_grads:
        assert_close(
            *[torch.cat([g.flatten() for g in side.values()]) for side in (got_grads, want_grads)], roundings=16
        )


def fused(model):
    return {kind: sorted(paths) for kind, paths in apex.explain(model).fused.items() if paths}
