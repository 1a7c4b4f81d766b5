"""A model under amp stays an ordinary module."""

import collections
import copy
import dataclasses
import inspect
import pickle
import types

import pytest
import torch
from torch import nn

from apex import amp
from apex.normalization import FusedLayerNorm
from support import assert_close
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
        "trace": lambda model: torch.jit.trace(model, x, check_trace=False),
        "script": torch.jit.script,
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
