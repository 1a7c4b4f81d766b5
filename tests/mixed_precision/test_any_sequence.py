"""Whatever is done to an optimizer, in any order, it trains as plain float32 does.

APEX_EXAMPLES sets how many sequences each way to train gets.
"""

import copy
import io
import os
import pickle

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from torch import nn

from apex import amp
from apex._runtime import gate
from apex.optimizers import FusedSGD
from apex.parallel.LARC import LARC
from support import assert_close
from support.memory import Budget, FailingAllocations
from support.training import (
    F32,
    SECOND_LR,
    TRUST,
    WAYS,
    Forwarding,
    Plain,
    UnderAmp,
    WithGradScaler,
    Wrapped,
    new_parameter,
)

SHAPES = {"a": (8, 8), "b": (65,), "c": (4, 4, 5), "d": (70,)}
LEAST_SIZE = 64
either, picks = st.booleans(), st.integers(0, 3)


class Training(RuleBasedStateMachine):
    def __init__(self, way, devices):
        super().__init__()
        self.way, self.devices, self.plain = way, devices, Plain(way.rule)
        self.generator = torch.Generator().manual_seed(0)
        self.plain.add_group({name: self.draw(SHAPES[name]) for name in "ab"})
        self.model = nn.ParameterDict({name: nn.Parameter(p.clone()) for name, p in self.plain.weights.items()})
        self.model.to(devices[0], way.dtype)
        self.second = FusedSGD([torch.zeros(1, device=devices[0], requires_grad=True)], lr=SECOND_LR)
        self.optimizer = self.outer = way.start(self.model, self.second)
        self.stepped, self.saved = dict(self.plain.weights), None
        self.has_begun = self.has_stepped = self.is_delayed = False
        self.steps = 0

    def draw(self, shape):
        """Eighths, so that sums of a few are exact in any dtype."""
        return torch.randint(-8, 9, shape, generator=self.generator) / 8

    def pick(self, number):
        return list(self.model)[number % len(self.model)]

    def optimizers(self):
        return [self.optimizer, self.second] if self.way.can_share else [self.optimizer]

    def parts(self):
        return [self.model, *self.optimizers(), *self.way.parts()]

    def weights(self):
        """With all the bits that are kept of them."""
        optimizer, found = self.optimizer, {}
        if self.way.is_sharded:
            return dict(self.model)
        if hasattr(optimizer, "fp32_groups_flat"):
            flat = torch.cat(optimizer.fp32_groups_flat).split([p.numel() for p in self.model.values()])
            return {name: part.view(SHAPES[name]) for name, part in zip(self.model, flat)}
        for name, p in zip(self.model, amp.master_params(optimizer), strict=True):
            state = optimizer.state.get(p, {})
            if "param_remainder" in state:
                p = ((p.detach().view(torch.int16).int() << 16) + state["param_remainder"]).view(F32)
            found[name] = state.get("master_param", p)
        return found

    # Gradients.

    def run_backward(self, idle=None, factor=1.0, delay=False):
        names = [name for name in self.model if name != idle or self.way.needs_every_gradient]
        slopes = {name: self.draw(SHAPES[name]) for name in names}
        slopes[names[-1]].view(-1)[3] = factor
        loss = sum((self.model[name].float() * slope.to(self.devices[0])).sum() for name, slope in slopes.items())
        self.way.backward(loss, self.optimizers(), delay)
        self.plain.backward(slopes)
        self.has_begun, self.is_delayed = True, delay and isinstance(self.way, UnderAmp)
        if isinstance(self.way, UnderAmp):
            self.plain.is_marked |= factor != 1
        else:
            self.plain.is_marked = self.way.marks_overflows and self.plain.has_overflow()
        return loss

    @rule(idle=st.none() | picks, delay=either)
    def backward(self, idle, delay):
        self.run_backward(None if idle is None else self.pick(idle), delay=delay)

    @precondition(lambda self: self.way.skips)
    @rule(value=st.sampled_from([torch.inf, torch.nan]))
    def overflow(self, value):
        self.run_backward(factor=value)

    @rule(by_model=either, to_none=either)
    def zero_grad(self, by_model, to_none):
        to_none |= self.is_delayed or self.plain.has_overflow()
        for owner in [self.model] if by_model and not self.way.is_sharded else self.optimizers():
            owner.zero_grad(set_to_none=to_none)
        self.plain.zero_grad(to_none)

    # Steps.

    @rule(fresh=either)
    def step(self, fresh):
        self.take_step(fresh, lambda: self.way.step(self.outer))

    @precondition(lambda self: not isinstance(self.way, WithGradScaler) and not self.plain.is_marked)
    @rule()
    def step_with_a_closure(self):
        losses = []

        def closure():
            self.zero_grad(by_model=False, to_none=True)
            losses.append(self.run_backward())
            return losses[-1]

        self.take_step(False, lambda: losses.append(self.outer.step(closure)))
        assert len(losses) == 2 and losses[0] is losses[1]

    @rule(allowed=st.integers(0, 12))
    def run_out_of_memory_and_try_again(self, allowed):
        def attempt():
            before = [p.clone() for p in self.model.values()]
            try:
                with self.shortage(allowed):
                    self.way.step(self.outer)
            except torch.OutOfMemoryError:
                torch.testing.assert_close(list(self.model.values()), before, rtol=0, atol=0)
                self.way.step(self.outer)

        if self.way.is_sharded or not isinstance(self.way, WithGradScaler) or self.outer is self.optimizer:
            self.take_step(True, attempt)

    def shortage(self, allowed):
        if self.way.is_sharded:
            return Budget(2**16 * 2 * allowed + 2**16)
        if self.way.rule.kind.__module__.startswith("torch"):  # whose own steps promise nothing
            inner = getattr(self.optimizer, "optimizer", self.optimizer)
            return inner.register_step_pre_hook(run_out)
        return FailingAllocations(allowed, LEAST_SIZE)

    def take_step(self, fresh, step):
        way, plain = self.way, self.plain
        if fresh or (not plain.grads and not way.keeps_gradients):
            self.run_backward()
        step()
        if way.can_share:
            self.second.step()
        is_skipped = plain.is_marked if way.marks_overflows else plain.has_overflow()
        if not is_skipped:
            plain.step()
            self.has_stepped, self.steps = True, self.steps + 1
            self.compare()
        if isinstance(way, UnderAmp):
            plain.is_marked = self.is_delayed = False
        if is_skipped or plain.shared or plain.larcs or not way.keeps_gradients or getattr(way, "level", "") == "O2":
            self.zero_grad(by_model=True, to_none=True)

    def compare(self):
        for name, got in self.weights().items():
            precision = got.dtype if self.way.precision == F32 else self.way.precision
            assert_close(got, self.plain.weights[name], roundings=1 + self.steps / 4, dtype=precision)
            if self.way.precision != F32:
                self.plain.weights[name] = got.detach().to("cpu", F32, copy=True)
        self.stepped = dict(self.plain.weights)

    @invariant()
    def the_model_holds_the_weights(self):
        for name, p in self.model.items():
            assert_close(p, self.plain.weights[name], dtype=p.dtype, roundings=1 + (p.dtype == F32) * self.steps / 4)

    # Checkpoints and copies.

    @rule(swapped=either)
    def save(self, swapped):
        """Other weights, such as averaged ones, may be in the model while the optimizer is read."""
        weights = copy.deepcopy(self.model.state_dict())
        if swapped:
            self.model.load_state_dict({name: value + 1 for name, value in weights.items()})
        list(amp.master_params(self.optimizer)), getattr(self.optimizer, "param_groups_master", None)
        torch.save([weights, *(part.state_dict() for part in self.parts()[1:])], file := io.BytesIO())
        self.model.load_state_dict(weights)
        # The sharded optimizers save masters as they would be made, and these win over the model.
        if not (swapped and self.way.is_sharded):
            self.saved = file.getvalue(), self.plain.state_dict(), self.stepped

    @precondition(lambda self: self.saved)
    @rule(model_first=either, reads=either)
    def load(self, model_first, reads):
        pairs = list(zip(self.parts(), torch.load(io.BytesIO(self.saved[0]), map_location="cpu", weights_only=True)))
        for part, state in pairs if model_first else pairs[::-1]:
            part.load_state_dict(state)
            if reads:
                list(amp.master_params(self.optimizer)), getattr(self.optimizer, "param_groups_master", None)
        if self.plain.is_marked and not self.saved[1]["is_marked"]:
            self.plain.zero_grad()
        vars(self.plain).update(copy.deepcopy(self.saved[1]))
        self.stepped, self.has_begun, self.has_stepped = self.saved[2], True, True
        if not self.way.keeps_gradients:
            self.zero_grad(by_model=False, to_none=True)

    @precondition(lambda self: not self.way.is_sharded)
    @rule(by_pickle=either)
    def duplicate(self, by_pickle):
        everything = self.model, self.optimizer, self.outer, self.second
        copies = pickle.loads(pickle.dumps(everything)) if by_pickle else copy.deepcopy(everything)
        self.model, self.optimizer, self.outer, self.second = copies
        self.plain.zero_grad()  # parameters are copied without their gradients

    @rule()
    def drop_the_caches(self):
        inner = getattr(self.optimizer, "optimizer", self.optimizer)
        vars(inner).pop("_caches", None)
        owners = [vars(self.optimizer).get(name) for name in ("_amp_stash", "_groups")]
        for masters in filter(
            None, [vars(inner).get("_watched_masters"), *(owner and owner.masters for owner in owners)]
        ):
            masters._seen = [None] * len(masters.models), [None] * len(masters.models)

    @precondition(lambda self: not isinstance(self.way, WithGradScaler))
    @rule()
    def move(self):
        """Without a second device, to other memory. Optimizers move their state when they load it."""
        self.devices = self.devices[::-1]
        self.model._apply(lambda tensor: tensor.to(self.devices[0], copy=True))
        for optimizer in self.optimizers():
            optimizer.load_state_dict(optimizer.state_dict())

    # Changes to the parameters.

    def other_values(self, name):
        """Of the other sign, so that no old master rounds to them."""
        values = torch.where(self.stepped[name] > 0, -1, 1) * (self.draw(SHAPES[name]).abs() + 0.25)
        self.plain.weights[name] = values
        return values

    def take_leftovers(self, name):
        """Remainders cannot tell that their weight was written, and stay."""
        if self.way.rule.options.get("store_param_remainders"):
            self.plain.weights[name] = self.weights()[name].detach().to("cpu", F32, copy=True)

    @precondition(lambda self: not (self.way.is_sharded and self.has_begun))
    @rule(number=picks, through_data=either)
    def write(self, number, through_data):
        p = self.model[name := self.pick(number)]
        with torch.no_grad():
            (p.data if through_data and not self.has_stepped else p).copy_(self.other_values(name))
        self.take_leftovers(name)

    @precondition(lambda self: len(self.model) < len(SHAPES))
    @rule()
    def add_a_parameter(self):
        if self.way.is_sharded and self.has_stepped:
            return  # they have one count for all groups
        self.zero_grad(by_model=False, to_none=True)
        values = self.draw(SHAPES[name := list(SHAPES)[len(self.model)]])
        self.model[name] = new_parameter(values, self.model["a"])
        self.optimizer.add_param_group({"params": [self.model[name]]})
        self.plain.add_group({name: values})
        self.stepped, self.saved = {**self.stepped, name: values}, None

    @precondition(lambda self: not self.way.needs_every_gradient and "b" not in self.plain.shared)
    @rule()
    def replace_a_parameter(self):
        self.zero_grad(by_model=False, to_none=True)
        params, state = self.optimizer.param_groups[0]["params"], self.optimizer.state
        old, self.model["b"] = params[1], new_parameter(self.other_values("b"), self.model["b"])
        params[1] = self.model["b"]
        if old in state:
            state[params[1]] = state.pop(old)
        self.take_leftovers("b")

    @precondition(lambda self: self.way.can_share)
    @rule(number=picks)
    def share_a_parameter(self, number):
        if (name := self.pick(number)) not in self.plain.shared and not self.plain.is_marked:
            self.zero_grad(by_model=False, to_none=True)
            self.second.add_param_group({"params": [self.model[name]]})
            self.plain.shared.append(name)
            self.saved = None

    # Wrappers.

    @precondition(lambda self: not self.way.is_sharded and not isinstance(self.way, WithGradScaler))
    @rule(kind=st.sampled_from(["larc", "object", "scheduler"]))
    def wrap(self, kind):
        has_wide_gradients = next(amp.master_params(self.optimizer)).dtype == F32 and self.way.keeps_gradients
        if kind == "larc" and has_wide_gradients and self.outer is self.optimizer:
            self.outer, self.plain.larcs = LARC(self.outer, TRUST), 1
        elif kind == "object":
            self.outer = Forwarding(self.outer)
        elif kind == "scheduler" and not isinstance(self.way, Wrapped):
            torch.optim.lr_scheduler.ConstantLR(self.optimizer, factor=1.0)


def run_out(*_):
    raise torch.OutOfMemoryError


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WAYS)
def test_it_trains_as_plain_float32_does(name, monkeypatch, request):
    devices = [torch.device("cuda", 0), torch.device("cpu")] if torch.cuda.is_available() else [torch.device("cpu")] * 2
    if WAYS[name].is_sharded:
        request.getfixturevalue("one_rank")
    if list(WAYS).index(name) % 3 == 0:  # as on a GPU, where the step itself is told to skip
        monkeypatch.setattr(gate, "is_free_to_read", lambda tensor: False)
    examples, phases = int(os.environ.get("APEX_EXAMPLES", 6)), [hypothesis.Phase.generate]  # shrinking takes minutes
    settings = hypothesis.settings(
        max_examples=examples, stateful_step_count=40, phases=phases, report_multiple_bugs=False
    )
    machine = hypothesis.seed(list(WAYS).index(name))(lambda: Training(WAYS[name], devices))
    run_state_machine_as_test(machine, settings=settings)
