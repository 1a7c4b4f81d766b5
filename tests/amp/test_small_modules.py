from collections import OrderedDict, namedtuple

import numpy
import torch

import apex

Pair = namedtuple("Pair", "first second")


class Batch:
    def to(self, dtype):
        return dtype


def test_applier_reaches_tensors_and_objects_with_to_and_keeps_containers():
    others = ["text", numpy.ones(2), 3, None, range(2), iter([torch.ones(1)]), Batch]
    value = OrderedDict(pair=Pair(torch.ones(1), [torch.arange(2)]), batch=(Batch(),), others=others)
    seen = []
    result = apex.amp._initialize.applier(value, lambda leaf: seen.append(leaf) or leaf.to(torch.half))
    assert [type(leaf) for leaf in seen] == [torch.Tensor, torch.Tensor, Batch]
    assert (type(result), type(result["pair"])) == (OrderedDict, Pair) and result["others"] is others
    assert result["pair"].first.dtype == result["pair"].second[0].dtype == result["batch"][0] == torch.half
    assert value["pair"].first.dtype == torch.float32


def test_the_recipe_for_data_parallel_under_o2():
    model = apex.amp.initialize(torch.nn.Linear(2, 2), opt_level="O2", verbosity=0)
    options = apex.amp._amp_state.opt_properties.options
    inputs = apex.amp._initialize.applier((torch.ones(2),), lambda x: x.to(options["cast_model_type"]))
    output = apex.amp._initialize.applier(
        model(*inputs), lambda x: x.to(options.get("cast_model_outputs", torch.float))
    )
    assert (inputs[0].dtype, output.dtype) == (torch.float16, torch.float32)


def test_the_version_is_a_module():
    assert ".".join(map(str, apex.amp.__version__.VERSION)) == apex.amp.__version__.__version__ == "0.1.0"


def test_the_predicates():
    utils, compat, x, n = apex.amp.utils, apex.amp.compat, torch.ones(1).half(), torch.arange(1)
    assert [utils.is_nested(value) for value in ([], (), {}, x)] == [True, True, False, False]
    assert all(map(utils.is_fp_tensor, (x, [], (x, [x, ()]))))
    assert not any(map(utils.is_fp_tensor, (n, 1.0, [x, [n]], {"x": x}, None)))
    assert compat.filter_attrs(torch, ["sin", "absent", "cos"]) == ["sin", "cos"]
    assert compat.is_tensor_like(n) and not compat.is_tensor_like([x])
    assert compat.is_floating_point(x) and not compat.is_floating_point(n)
    assert apex.amp.rnn_compat.has_old_rnns() is False
    assert compat.filter_attrs(torch, apex.amp.rnn_compat.RNN_NAMES) == ["rnn_relu", "rnn_tanh", "gru", "lstm"]
