"""A model under amp stays an ordinary module."""

import collections
import contextlib
import copy
import dataclasses
import inspect
import operator
import pickle
import types

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from apex import amp
from apex.normalization import FusedLayerNorm
from support import assert_close, torchscript
from support.amp import make_model, train
from support.optimizers import are_equal

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor


class Batch(list):
    def to(self, dtype):
        return Batch([dtype])


class Echo(nn.Module):
    def forward(self, value, extra=None):
        self.seen = value
        return value


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_casts_and_its_own_weights(level, duplicate, device):
    model = amp.initialize(nn.Linear(3, 2, bias=False).to(device), opt_level=level)
    other, x = duplicate(model), torch.ones(1, 3, device=device)
    other.weight.data.fill_(1)
    assert (other(x).tolist(), other(x).dtype) == ([[3.0, 3.0]], model(x).dtype)
    assert model(x).max() < 3
    assert other.state_dict()["weight"].dtype == torch.float32


def test_a_replica_computes_with_its_own_weights():
    model = amp.initialize(nn.Linear(3, 2, bias=False), opt_level="O2")
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.ones(2, 3).half(), None
    assert replica(torch.ones(3)).tolist() == [3.0, 3.0]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_inside_data_parallel(level, gpu):
    model = nn.Linear(6, 3).to(gpu)
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), lr=0.1), opt_level=level)
    parallel, x = nn.DataParallel(model, [0, 0]), torch.randn(4, 6, device=gpu)
    assert parallel(x).dtype == model(x).dtype
    assert_close(parallel(x), model(x), dtype=torch.float16)
    before = model.weight.detach().clone()
    assert not torch.equal(train(parallel, optimizer, [0])[-2], before)


def test_the_class_looks_the_same():
    model = amp.initialize(Echo(), opt_level="O2")
    assert (type(model).__name__, type(model).__module__, repr(model)) == ("Echo", __name__, "Echo()")
    assert list(inspect.signature(model.forward).parameters) == ["value", "extra"]
    assert type(model)()(torch.ones(1).half()).dtype == torch.float16  # a new instance is not under amp


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: Pair(x, 1), lambda v: v.first),
        (lambda x: collections.OrderedDict(a=x), lambda v: v["a"]),
        (lambda x: collections.defaultdict(list, a=x), lambda v: v["a"]),
        (lambda x: collections.UserDict(a=x), lambda v: v["a"]),
        (lambda x: types.MappingProxyType({"a": x}), lambda v: v["a"]),
        (lambda x: x.expand(2, 2).max(0), lambda v: v.values),
        (Record, lambda v: v.value),
        (lambda x: nn.utils.rnn.pack_sequence([x]), lambda v: v.data),
    ],
)
def test_casts_keep_containers_and_leave_the_callers_alone(wrap, unwrap):
    model, given = amp.initialize(Echo(), opt_level="O2"), wrap(torch.ones(2))
    result = model(given)
    assert type(model.seen) is type(result) is type(given)
    assert [unwrap(value).dtype for value in (given, model.seen, result)] == [torch.float32, torch.half, torch.float32]


def test_an_iterable_batch_casts_itself_and_other_values_pass():
    model, cache = amp.initialize(Echo(), opt_level="O2"), []
    model(Batch([torch.ones(1)]))
    assert model.seen == [torch.float16]
    assert model(cache) is cache


def test_a_recurrent_layer(device):
    model = amp.initialize(nn.GRU(4, 4, 2).to(device), opt_level="O2")
    output, _ = model(torch.randn(3, 2, 4, device=device))
    assert (output.dtype, model.weight_ih_l0.dtype) == (torch.float32, torch.float16)
    if device.type == "cuda":
        assert len({p.untyped_storage().data_ptr() for p in model.parameters()}) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("transform", ["compile", "trace", "script", "fx"])
def test_compiled_models(level, when, transform):
    torch.compiler.reset()
    x = torch.randn(5, 6)
    convert = {
        "compile": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
        "trace": lambda model: torchscript.trace(model, x, check_trace=False),
        "script": torchscript.script,
        "fx": torch.fx.symbolic_trace,
    }[transform]
    model = nn.Sequential(nn.Linear(6, 6), FusedLayerNorm(6))
    want = model(x)
    model = amp.initialize(convert(model) if when == "before" else model, opt_level=level)
    model = convert(model) if when == "after" else model
    loses_casts = (level, when) == ("O2", "after") and transform in ("script", "fx")
    assert_close(model(x.half() if loses_casts else x), want, roundings=4, dtype=torch.float16)


def test_one_model_inside_another():
    model = make_model("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    amp.initialize([model, model[3]], optimizer, opt_level="O2")
    assert model[3](torch.ones(8)).dtype == torch.float32
    assert not are_equal(train(model, optimizer, [0]), train(model, optimizer, [1]))


def test_bfloat16_and_extra_state(device):
    class Stateful(nn.Linear):
        def get_extra_state(self):
            return {"note": 1}

    model = amp.initialize(Stateful(2, 2).to(device), opt_level="O2", cast_model_type=torch.bfloat16)
    assert (model.weight.dtype, model.state_dict()["weight"].dtype) == (torch.bfloat16, torch.float32)
    assert model.state_dict()["_extra_state"] == {"note": 1}
    assert model.state_dict(keep_vars=True)["weight"] is model.weight


@pytest.mark.parametrize("fault", ["wrapped", "seen", "wrapper", "outputs"])
def test_a_failed_call_changes_nothing(fault):
    from apex.fp16_utils import FP16_Optimizer

    model = make_model("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    models, options = [model, nn.DataParallel(nn.Identity())] if fault == "wrapped" else model, {}
    if fault == "seen":
        amp.initialize(nn.Identity(), optimizer, opt_level="O0")
    elif fault == "wrapper":
        optimizer = FP16_Optimizer(optimizer)
    elif fault == "outputs":
        options["cast_model_outputs"] = "half"
    for level in ("O1", "O2"):
        with pytest.raises(TypeError if fault == "outputs" else RuntimeError):
            amp.initialize(models, optimizer, opt_level=level, **options)
    assert (type(model), model[0].weight.dtype) == (nn.Sequential, torch.float32)
    assert not torch.is_autocast_enabled("cpu")


def test_hard_override_turns_errors_into_warnings(capsys):
    amp._amp_state.hard_override = True
    amp.initialize(make_model("cpu").half(), opt_level="O1", master_weights=True)
    assert capsys.readouterr().out.count("Warning:") == 2
    assert amp._amp_state.opt_properties.master_weights is True


class Writer(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write

    def forward(self, *args, **kwargs):
        return self.write(*args, **kwargs)


def at_o2(write):
    return amp.initialize(Writer(write), opt_level="O2", verbosity=0)


def thirds(device, *shape):
    """Values that float16 cannot hold."""
    return torch.full(shape or (4,), 1 / 3, device=device)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
@pytest.mark.parametrize("raises", [False, True])
def test_writes_into_a_mapping_reach_the_caller(kind, raises, device):
    def write(cache):
        cache["length"] += 1
        cache["new"] = cache["past"] * 3
        cache["layers"][0]["seen"] = True
        cache["renamed"] = cache.pop("old")
        cache["used"] = cache.pop("used")
        if raises:
            raise KeyError

    past, old, layer = thirds(device), thirds(device), {"key": thirds(device)}
    layers = [layer]
    cache = kind(used=1, length=0, past=past, old=old, layers=layers)
    with pytest.raises(KeyError) if raises else contextlib.nullcontext():
        at_o2(write)(cache=cache)
    assert list(cache) == ["length", "past", "layers", "new", "renamed", "used"]
    assert (cache["length"], cache["new"].tolist(), layer["seen"]) == (1, [1.0] * 4, True)
    assert all(
        map(operator.is_, [cache["past"], cache["renamed"], cache["layers"], *layers], [past, old, layers, layer])
    )
    assert layer["key"].dtype == torch.float32


def test_writes_into_a_list_that_is_passed_twice(device):
    def write(window, again):
        window.pop(0)
        again[0].append("new")
        window[1] = len(window)

    window = [thirds(device) for _ in range(3)]
    second = window[1]
    at_o2(write)(window, (window,))
    assert window[0] is second
    assert window[1:] == [3, "new"]


@pytest.mark.parametrize("slots", [False, True])
def test_writes_into_a_dataclass(slots, device):
    def write(state):
        state.steps += 1

    past = thirds(device)
    state = dataclasses.make_dataclass("State", ["past", "steps"], slots=slots)(past, 0)
    at_o2(write)(state)
    assert state.steps == 1
    assert state.past is past


def test_a_mapping_that_makes_its_values_anew_is_not_overwritten(device):
    class Views(collections.UserDict):
        def __getitem__(self, key):
            return self.data[key][:]

    given = Views(past=thirds(device))
    at_o2(len)(given)
    assert given["past"].dtype == torch.float32


@pytest.mark.parametrize("made_in", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("called_in", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_writes_into_a_tensor_change_only_those_elements(made_in, called_in, device):
    weight = torch.full((), 2.0, device=device, requires_grad=True)

    def write(caches, position):
        caches["key"][position] = weight * position

    with made_in():
        cache = thirds(device)
    model, third = at_o2(write), cache[0].item()
    with called_in():
        model({"key": cache}, 1), model({"key": cache}, 2)
    assert cache.tolist() == [third, 2.0, 4.0, third]
    assert cache.requires_grad == (made_in is called_in is contextlib.nullcontext)


def test_writes_into_views_that_overlap(device):
    whole = torch.zeros(3, device=device)
    at_o2(lambda left, right: (left[1].fill_(1), right[1].fill_(2)))(whole[:2], whole[1:])
    assert whole.tolist() == [0, 1, 2]


def test_writing_back_does_not_wait_for_the_gpu(gpu):
    model, cache = at_o2(lambda cache: cache[:1].zero_()), thirds(gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(cache)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache[0] == 0


def test_tensors_that_cannot_take_a_write_keep_their_values(device):
    model = at_o2(lambda x: x.mul_(2))
    for x in torch.ones(1, device=device).expand(3), torch.ones(3, device=device, requires_grad=True):
        assert (model(x).tolist(), x.tolist()) == ([2] * 3, [1] * 3)
    x = torch.ones(3, device=device)
    assert (at_o2(lambda x: x.unsqueeze_(0))(x).shape, x.shape) == ((1, 3), (3,))
    assert torch.vmap(model)(x).tolist() == [2] * 3


def test_an_input_that_is_only_read_can_be_saved_for_backward(device):
    x, weight = torch.ones(2, device=device), torch.ones(2, device=device, requires_grad=True)
    loss = (x * weight).sum()
    at_o2(torch.neg)(x)
    assert torch.autograd.grad(loss, weight)[0].tolist() == [1, 1]


def test_a_compiled_forward_writes_into_containers_and_is_compiled_once(device):
    def write(cache, history):
        cache["last"] = cache["past"] + 1
        history.append(history.pop(0))
        return cache["last"]

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    model = torch.compile(at_o2(write), fullgraph=True, backend=counter)
    for _ in range(3):
        past, first, second = torch.ones(2, device=device), thirds(device), thirds(device)
        cache, history = {"past": past}, [first, second]
        model(cache, history)
        assert cache["last"].tolist() == [2, 2]
        assert all(map(operator.is_, [cache["past"], *history], [past, second, first]))
    assert counter.frame_count == 1


def test_a_write_with_a_graph_reaches_the_caller_with_it():
    class Remembering(nn.Linear):
        def forward(self, x, memory):
            memory[x.long()] = super().forward(x)

    model, memory = amp.initialize(Remembering(1, 1), opt_level="O2", verbosity=0), torch.zeros(4)
    for x in 2.0, 3.0:
        model(torch.full((1,), x), memory)
    memory.sum().backward()
    assert model.weight.grad.item() == 5
