"""A small language model whose head can be lazy, beside an untouched copy."""

import copy

import torch
import torch.nn.functional as F

from apex._optimize.logits import lazy_logits

CLASSES, FEATURES = 40, 8


class Head(torch.nn.Linear):
    is_lazy = False

    def __init__(self, bias=True):
        super().__init__(FEATURES, CLASSES, bias)
        self.reports = []

    def forward(self, input):
        if not self.is_lazy:
            return super().forward(input)
        return lazy_logits(input, self.weight, self.bias, lambda fused, why: self.reports.append(fused or why))


def causal_loss(logits, tokens):
    labels = F.pad(tokens, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.float().view(-1, CLASSES), labels.view(-1).to(logits.device))


class Model(torch.nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.embedding = torch.nn.Embedding(CLASSES, FEATURES)
        self.body = torch.nn.Linear(FEATURES, FEATURES)
        self.head, self.loss_function = Head(), causal_loss
        if tied:
            self.head.weight = self.embedding.weight

    def hidden(self, tokens):
        return self.body(self.embedding(tokens)).tanh()

    def forward(self, tokens, with_loss=True):
        logits = self.head(self.hidden(tokens))
        return (self.loss_function(logits, tokens), logits) if with_loss else logits


def pair(device="cpu", dtype=torch.float32, **options):
    """A lazy model, a plain one, and tokens."""
    plain = Model(**options).to(device, dtype)
    lazy = copy.deepcopy(plain)
    lazy.head.is_lazy = True
    return lazy, plain, torch.randint(CLASSES, (3, 5), device=device)


def gradients(model):
    return [p.grad for p in model.parameters()]


def compare(program, device="cpu", dtype=torch.float32, **options):
    """`program(model, tokens)` must give the same result and gradients either way. Returns what the head reported."""
    lazy, plain, tokens = pair(device, dtype, **options)
    got, want = [(program(model, tokens), gradients(model)) for model in (lazy, plain)]
    torch.testing.assert_close(got, want)
    return lazy.head.reports
