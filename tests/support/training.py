"""Every way to train, behind one interface, and the plain float32 training that each must equal."""

import copy
import dataclasses
import functools

import torch
from torch import nn

from apex import amp, fp16_utils, optimizers
from apex.contrib import optimizers as contrib
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB
from support.optimizers import (
    DECAY,
    LR,
    OPTIMIZERS,
    Declaration,
    adam_2019_update,
    adam_update,
    lamb_update,
    sgd_update,
)

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SECOND_LR, TRUST = 2.0**-14, 0.02  # the first is far below what 16 bits can hold


class Plain:
    """Weights, gradients and state by name, with no scale, no copies and no caches."""

    def __init__(self, rule):
        self.rule, self.weights, self.grads, self.states = rule, {}, {}, {}
        self.groups, self.counts, self.shared = [], [], []
        self.is_marked, self.larcs = False, 0

    def add_group(self, weights):
        self.weights |= weights
        self.groups.append(list(weights))
        self.counts.append(0)

    def backward(self, slopes):
        for name, slope in slopes.items():
            self.grads[name] = self.grads.get(name, 0) + slope

    def zero_grad(self, to_none=True):
        self.grads = {} if to_none else {name: torch.zeros_like(grad) for name, grad in self.grads.items()}

    def has_overflow(self):
        return not all(grad.isfinite().all() for grad in self.grads.values())

    def step(self):
        options, weights, grads = self.rule.options, self.weights, self.grads
        for name in grads if self.larcs else ():
            p, g = weights[name].norm(), grads[name].norm()
            if p and g:
                grads[name] = min(TRUST * p / (g + DECAY * p + 1e-8) / LR, 1) * (grads[name] + DECAY * weights[name])
        limit = options.get("clip_grad_norm") or options.get("max_grad_norm") or torch.inf
        for number, group in enumerate(self.groups):
            self.counts[number] += 1
            measured = [name for name in grads if name in group or self.rule.update is not adam_2019_update]
            factor = min(1, limit / (sum(grads[name].square().sum() for name in measured) ** 0.5 + 1e-6))
            for name in filter(grads.__contains__, group):
                state = self.states.setdefault(name, {})
                state["own count"] = state.get("own count", 0) + 1
                count = state["own count"] if self.rule.kind is torch.optim.AdamW else self.counts[number]
                settings = {**options, "weight_decay": 0 if self.larcs else DECAY}
                weights[name] = weights[name] - LR * self.rule.update(
                    weights[name], grads[name] * factor, state, count, settings
                )
        for name in filter(grads.__contains__, self.shared):
            weights[name] = weights[name] - SECOND_LR * grads[name]

    def state_dict(self):
        return copy.deepcopy({name: getattr(self, name) for name in ("weights", "states", "counts", "is_marked")})


@dataclasses.dataclass
class Way:
    """Backward and step as in plain PyTorch. Subclasses are the other ways."""

    rule: Declaration
    dtype: torch.dtype = F32  # of the model as it is made
    precision: torch.dtype = F32  # of what it keeps of the weights and the moments

    keeps_gradients = True  # from one step or checkpoint to the next
    marks_overflows = False  # as opposed to finding them in the gradients at the step
    needs_every_gradient = is_sharded = False

    @property
    def skips(self):
        return "clip_grad_norm" in self.rule.options or self.rule.kind is optimizers.FusedMixedPrecisionLamb

    @property
    def can_share(self):
        return self.dtype == F32 and not self.skips

    def start(self, model, second):
        return self.rule.make(model.parameters())

    def backward(self, loss, optimizers, delay=False):
        loss.backward()

    def step(self, optimizer, *closure):
        return optimizer.step(*closure)

    def parts(self):
        """What has a state dict, besides the model and the optimizers."""
        return []


class WithGradScaler(Way):
    keeps_gradients, skips = False, True

    def start(self, model, second):
        self.scaler = torch.amp.GradScaler(model["a"].device.type, init_scale=16.0, growth_interval=2)
        return super().start(model, second)

    def backward(self, loss, optimizers, delay=False):
        self.scaler.scale(loss).backward()

    def step(self, optimizer):
        self.scaler.step(optimizer)
        self.scaler.update(min(self.scaler.get_scale(), 32.0) if self.scaler.get_scale() > 32 else None)

    def parts(self):
        return [self.scaler]


class Sharded(WithGradScaler):
    needs_every_gradient = is_sharded = True


@dataclasses.dataclass
class UnderAmp(Way):
    level: str = "O2"

    marks_overflows = skips = True

    @property
    def can_share(self):
        return self.precision == F32

    def start(self, model, second):
        optimizer, limits = super().start(model, second), {"min_loss_scale": 1.0, "max_loss_scale": 32.0}
        amp.initialize(model, [optimizer, second], opt_level=self.level, loss_scale="dynamic", verbosity=0, **limits)
        amp._amp_state.loss_scalers[0]._scale_seq_len = 2
        return optimizer

    def backward(self, loss, optimizers, delay=False):
        with amp.scale_loss(loss, optimizers, delay_unscale=delay) as scaled:
            scaled.backward()

    def parts(self):
        return [amp]


@dataclasses.dataclass
class Wrapped(Way):
    wrapper: type = fp16_utils.FP16_Optimizer

    skips = True

    def __post_init__(self):
        self.keeps_gradients = self.marks_overflows = self.wrapper is fp16_utils.FP16_Optimizer
        self.needs_every_gradient = self.wrapper is optimizers.FP16_Optimizer

    def start(self, model, second):
        scaling = {"init_scale": 16.0, "scale_window": 2, "min_loss_scale": 1.0, "max_loss_scale": 32.0}
        return self.wrapper(super().start(model, second), 1.0, True, scaling, verbose=False)

    def backward(self, loss, optimizers, delay=False):
        optimizers[0].backward(loss)


class Forwarding(torch.optim.Optimizer):
    """Someone else's wrapper."""

    def __init__(self, inner):
        self.inner = inner

    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state)

    def step(self, *closure):
        return self.inner.step(*closure)

    def __getstate__(self):
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)


def _with(name, **options):
    rule = OPTIMIZERS[name]
    return dataclasses.replace(rule, options={**rule.options, **options})


def _ways():
    rules = OPTIMIZERS | {
        "adam-clip": _with("adamw", clip_grad_norm=2.0),
        "torch-adamw": Declaration(torch.optim.AdamW, adam_update),
        "torch-sgd": Declaration(torch.optim.SGD, sgd_update, {"momentum": 0.9}),
    }
    for name, rule in rules.items():
        yield name, Way(rule)
        yield f"{name}-O2", UnderAmp(rule)
    for name in ("adamw", "adam-2019", "sgd-damped", "novograd", "torch-sgd"):
        yield f"{name}-O0", UnderAmp(rules[name], level="O0")
        yield f"{name}-O1", UnderAmp(rules[name], level="O1")
        yield f"{name}-O3", UnderAmp(rules[name], precision=BF16, level="O3")
    moments = {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16}
    for name, modern in (("adam", functools.partial(_with, "adamw")), ("lamb", functools.partial(_with, "lamb"))):
        yield f"{name}-remainders", Way(modern(store_param_remainders=True, clip_grad_norm=2.0), BF16)
        yield f"{name}-stochastic", Way(modern(stochastic_rounding=True), BF16, BF16)
        yield f"{name}-moments", Way(modern(**moments), F32, BF16)
    yield "adam-masters-bfloat16", Way(_with("adamw", master_weights=True), BF16)
    yield "adam-2019-masters", Way(_with("adam-2019", master_weights=True), F16)
    for name in ("adam-capturable", "lamb-mixed"):
        yield f"{name}-float16", Way(rules[name], F16)
        yield f"{name}-scaler", WithGradScaler(rules[name], F16)
    yield "adamw-scaler", WithGradScaler(rules["adamw"])
    yield "adam-clip-scaler", WithGradScaler(rules["adam-clip"])
    for name in ("adam-2019", "sgd-damped", "torch-adamw"):
        for kind, module in (("general", fp16_utils), ("flat", optimizers), ("contrib", contrib)):
            yield f"{name}-{kind}", Wrapped(rules[name], F16, wrapper=module.FP16_Optimizer)
    yield "sharded-adam", Sharded(Declaration(DistributedFusedAdam, adam_update), F16)
    yield "sharded-adam-capturable", Sharded(Declaration(DistributedFusedAdam, adam_update, {"capturable": True}))
    yield "sharded-lamb", Sharded(Declaration(DistributedFusedLAMB, lamb_update), F16)


WAYS = dict(_ways())


def new_parameter(values, like):
    return nn.Parameter(values.to(like, copy=True))
