"""Each optimizer's rule in float64, and tensors in awkward layouts."""

from dataclasses import dataclass, field

import torch

from apex import optimizers
from apex.contrib import optimizers as contrib

BETAS = (0.8, 0.95)
LR, EPS, DECAY = 0.05, 1e-2, 0.1


def decay(options):
    return options.get("weight_decay", DECAY)


def moments(g, s, t, options):
    gain = 1 - BETAS[0] if options.get("grad_averaging", True) else 1
    s["m"] = BETAS[0] * s.get("m", 0) + gain * g
    s["v"] = BETAS[1] * s.get("v", 0) + (1 - BETAS[1]) * g * g
    return [1 - beta**t if options.get("bias_correction", True) else 1 for beta in BETAS]


def adam_update(p, g, s, t, options):
    decoupled = options.get("adam_w_mode", True)
    c1, c2 = moments(g if decoupled else g + decay(options) * p, s, t, options)
    return s["m"] / c1 / ((s["v"] / c2).sqrt() + EPS) + (decay(options) * p if decoupled else 0)


def adam_2019_update(p, g, s, t, options):
    s["t"] = s.get("t", 0) + 1
    c1, c2 = moments(g, s, s["t"], options)
    divisor = (s["v"] + EPS).sqrt() if options.get("eps_inside_sqrt") else s["v"].sqrt() + EPS
    return c2**0.5 / c1 * (s["m"] / divisor + decay(options) * p)


def lamb_update(p, g, s, t, options):
    u = adam_update(p, g, s, t, options)
    return u * p.norm() / u.norm() if p.norm() and u.norm() and decay(options) else u


def sgd_update(p, g, s, t, options):
    late, momentum = options.get("wd_after_momentum"), options.get("momentum", 0)
    d = g if late else g + decay(options) * p
    if momentum:
        s["b"] = momentum * s["b"] + (1 - options.get("dampening", 0)) * d if "b" in s else d
        d = d + momentum * s["b"] if options.get("nesterov") else s["b"]
    return d + decay(options) * p if late else d


def adagrad_update(p, g, s, t, options):
    decoupled = options.get("adagrad_w_mode")
    g = g if decoupled else g + decay(options) * p
    s["sum"] = s.get("sum", 0) + g * g
    return g / (s["sum"].sqrt() + EPS) + (decay(options) * p if decoupled else 0)


def novograd_update(p, g, s, t, options):
    is_l2, (beta1, beta2) = options.get("norm_type", 2) == 2, BETAS
    now = g.norm() if is_l2 or not g.numel() else g.abs().max()
    old = s.get("n", 0 if options.get("init_zero") else now)
    s["n"] = (beta2 * old**2 + (1 - beta2) * now**2).sqrt() if is_l2 else beta2 * old + (1 - beta2) * now
    divisor, inside = s["n"] / (1 - beta2**t) ** 0.5 + EPS, options.get("reg_inside_moment")
    s["m"] = beta1 * s.get("m", 0) + (1 - beta1) * (g / divisor + decay(options) * p if inside else g)
    return s["m"] / (1 - beta1**t) if inside else s["m"] / (1 - beta1**t) / divisor + decay(options) * p


@dataclass
class Declaration:
    kind: type
    update: object
    options: dict = field(default_factory=dict)

    def make(self, params, **overrides):
        shared = {"lr": LR, "weight_decay": DECAY}
        if self.update is not sgd_update:
            shared["eps"] = EPS
            if self.update is not adagrad_update:
                shared["betas"] = BETAS
        return self.kind(params, **{**shared, **self.options, **overrides})


class Reference:
    """Follows `params` of one group in float64. Call `step` while their gradients are set."""

    def __init__(self, declaration, params):
        self.declaration, self.params, self.steps = declaration, params, 0
        self.values = [p.detach().cpu().double().clone() for p in params]
        self.states = [{} for _ in params]

    def step(self):
        self.steps += 1
        options = self.declaration.options
        grads = {i: p.grad.cpu().double() for i, p in enumerate(self.params) if p.grad is not None}
        norm, factor = sum(float(g.square().sum()) for g in grads.values()) ** 0.5, 1
        if limit := options.get("max_grad_norm"):
            factor = min(1, limit / (norm + 1e-6))
        for i, g in grads.items():
            p = self.values[i]
            self.values[i] = p - LR * self.declaration.update(p, g * factor, self.states[i], self.steps, options)


OPTIMIZERS = {
    "adamw": Declaration(optimizers.FusedAdam, adam_update),
    "adam": Declaration(optimizers.FusedAdam, adam_update, {"adam_w_mode": False, "bias_correction": False}),
    "adam-capturable": Declaration(optimizers.FusedAdam, adam_update, {"capturable": True, "master_weights": True}),
    "adam-2019": Declaration(optimizers.FusedAdam, adam_2019_update, {"max_grad_norm": 2.0, "eps_inside_sqrt": False}),
    "adam-contrib": Declaration(contrib.FusedAdam, adam_2019_update, {"eps_inside_sqrt": True}),
    "sgd": Declaration(optimizers.FusedSGD, sgd_update),
    "sgd-nesterov": Declaration(optimizers.FusedSGD, sgd_update, {"momentum": 0.9, "nesterov": True}),
    "sgd-damped": Declaration(
        contrib.FusedSGD, sgd_update, {"momentum": 0.9, "dampening": 0.3, "wd_after_momentum": True}
    ),
    "lamb": Declaration(optimizers.FusedLAMB, lamb_update, {"max_grad_norm": 2.0}),
    "lamb-contrib": Declaration(contrib.FusedLAMB, lamb_update, {"max_grad_norm": 0, "adam_w_mode": False}),
    "lamb-mixed": Declaration(
        optimizers.FusedMixedPrecisionLamb,
        lamb_update,
        {"max_grad_norm": 2.0, "reduced_precision_dtype": torch.float16, "grad_averaging": False},
    ),
    "novograd": Declaration(optimizers.FusedNovoGrad, novograd_update),
    "novograd-peak": Declaration(
        optimizers.FusedNovoGrad, novograd_update, {"norm_type": 0, "reg_inside_moment": True, "init_zero": True}
    ),
    "adagrad": Declaration(optimizers.FusedAdagrad, adagrad_update),
}

LAYOUTS = ["contiguous", "offset", "reversed", "gaps"]
CANARY = 77.0


def laid_out(values, layout):
    """A copy of `values` in the middle of a storage full of canaries."""
    size, start = values.numel(), 17 if layout == "offset" else 16
    storage = torch.full((2 * size + 40,), CANARY, dtype=values.dtype, device=values.device)
    if layout == "gaps":
        view = storage[start : start + 2 * size].view(*values.shape, 2)[..., 0]
    elif layout == "reversed":
        view = storage[start : start + size].view(values.shape[::-1]).permute(list(range(values.dim()))[::-1])
    else:
        view = storage[start : start + size].view(values.shape)
    return view.copy_(values).detach()


def canaries_are_alive(tensor):
    storage = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage()).clone()
    storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).fill_(CANARY)
    return bool((storage == CANARY).all())


def make_params(device, dtype=torch.float32, shapes=((7, 5), (33,), (2, 3, 2, 2))):
    return [torch.nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes]


def fill_grads(params, seed=None):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    for p in params:
        p.grad = torch.randn(p.shape, generator=generator).to(p.device, p.dtype)


def copies(tensors):
    return [tensor.detach().clone() for tensor in tensors]


def are_equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))
