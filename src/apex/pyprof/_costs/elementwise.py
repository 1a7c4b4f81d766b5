"""Operators whose work is a multiple of their elements: pointwise ones, activations, norms, reductions, losses."""

import functools
import itertools
import math
from collections.abc import Sequence

from apex.pyprof._calls import Call, TensorSpec
from apex.pyprof._costs.registry import Cost, aten

_TESTS = "eq ne lt le gt ge logical_and logical_or logical_xor"
# (operands, FLOPs per result): operators
_POINTWISE = {
    (1, 1): "abs neg sign sgn ceil floor round trunc frac sqrt rsqrt reciprocal exp exp2 expm1 erf erfc erfinv sin cos "
    "tan sinh cosh bitwise_not logical_not isnan nan_to_num tril triu",
    (2, 1): "add sub rsub mul div floor_divide remainder pow maximum minimum clamp_min clamp_max masked_fill "
    f"bitwise_and bitwise_or bitwise_xor {_TESTS}",
    (3, 1): "addcmul addcdiv lerp where clamp",
    (2, 2): "fmod",
    (1, 4): "tanh sigmoid log log2 log10 log1p",
    (2, 4): "tanh_backward sigmoid_backward",
    (1, 20): "asin acos atan",
    (2, 20): "atan2",
}
POINTWISE = {name: counts for counts, names in _POINTWISE.items() for name in names.split()}

_ACTIVATIONS = "leaky_relu elu hardtanh hardswish hardsigmoid softplus mish threshold"
_BATCH_NORMS = "native_batch_norm cudnn_batch_norm miopen_batch_norm"
# family, FLOPs per element, then the operators and their passes over the input: forward, and backward
_PASSES = (
    ("activation", 1, f"relu celu {_ACTIVATIONS}", 2, _ACTIVATIONS.replace(" ", "_backward ") + "_backward", 3),
    ("activation", 8, "gelu", 2, "gelu_backward", 3),
    ("activation", 5, "silu", 2, "silu_backward", 3),
    ("softmax", 3, "_softmax", 3, "_softmax_backward_data", 5),
    ("softmax", 4, "_log_softmax", 3, "_log_softmax_backward_data", 5),
    ("norm", 8, _BATCH_NORMS, 4, _BATCH_NORMS.replace(" ", "_backward ") + "_backward", 5),
    ("norm", 8, "_native_batch_norm_legit _batch_norm_with_update", 4, "batch_norm_backward", 5),
    ("norm", 8, "native_layer_norm native_group_norm", 2, "native_layer_norm_backward native_group_norm_backward", 3),
    ("norm", 4, "_fused_rms_norm", 2, "_fused_rms_norm_backward", 3),
    ("pointwise", 5, "native_dropout", 2, "native_dropout_backward", 2),
)


def broadcast(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(max(column) if all(column) else 0 for column in columns)[::-1]


def per_element(tensor: TensorSpec, flops: int, passes: int, extra_flops: int = 0) -> Cost:
    """`flops` for each element, and `passes` reads or writes of the whole tensor."""
    return Cost(flops * tensor.numel + extra_flops, passes * tensor.nbytes, {"T": tensor.shape}, (tensor.dtype,))


def of_first(flops: int, passes: int, call: Call, extra_flops: int = 0) -> Cost:
    """`per_element` of the call's first argument."""
    return per_element(call.args[0], flops, passes, extra_flops)


def _pointwise(name: str, call: Call) -> Cost:
    operands, flops = POINTWISE[name]
    given = [value for value in call.args[:operands] if type(value) is TensorSpec]
    inputs = [tensor for tensor in given if tensor.shape] or [given[0]]  # a Python number is traced as a 0-d tensor
    shapes, widest = [tensor.shape for tensor in inputs], max(inputs, key=lambda tensor: tensor.itemsize)
    result = inputs[0] if call.name.endswith("_") else widest
    elements, size = math.prod(broadcast(shapes)), 1 if name in _TESTS.split() else result.itemsize
    dtypes = tuple(dict.fromkeys(tensor.dtype for tensor in (widest, *inputs)))
    return Cost(flops * elements, sum(tensor.nbytes for tensor in inputs) + size * elements, {"T": shapes}, dtypes)


for _name in POINTWISE:
    aten(_name, "pointwise")(functools.partial(_pointwise, _name))
for _family, _flops, _forward, _forward_passes, _backward, _backward_passes in _PASSES:
    _is_whole = _family == "activation"  # relu, for one, is a call of clamp_min
    aten(_forward, _family, _is_whole)(functools.partial(of_first, _flops, _forward_passes))
    aten(_backward, _family, _is_whole)(functools.partial(of_first, _flops, _backward_passes))
aten("sum amax amin", "reduction", whole=True)(functools.partial(of_first, 1, 1))
aten("mean", "reduction", whole=True)(functools.partial(of_first, 1, 1, extra_flops=1))
aten("norm linalg_vector_norm", "reduction", whole=True)(functools.partial(of_first, 2, 1, extra_flops=1))
aten("any all", "reduction", whole=True)(functools.partial(of_first, 0, 1))


@aten("dropout", "pointwise", whole=True)
def _dropout(call: Call) -> Cost:
    x, probability, is_training = call.args[:3]
    return per_element(x, 5, 2) if probability and is_training else per_element(x, 0, 0)


def mse_loss(x: TensorSpec, reduction: str, is_backward: bool) -> Cost:
    cost = per_element(x, 3, 2 + is_backward + (reduction == "none"))
    return cost._replace(params={**cost.params, "red": reduction})


@aten("mse_loss mse_loss_backward", "loss", whole=True)
def _mse_loss(call: Call) -> Cost:
    is_backward = call.name.endswith("backward")
    return mse_loss(call.args[is_backward], ("none", "mean", "sum")[call.args[2 + is_backward]], is_backward)


@aten("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward", "loss", whole=True)
def _nll_loss(call: Call) -> Cost:
    """The half of cross entropy after log_softmax. Forward picks an entry per label; backward writes them all."""
    is_backward = call.name.endswith("backward")
    x, labels = call.args[is_backward : is_backward + 2]
    moved = x.nbytes if is_backward else labels.numel * x.itemsize
    return Cost(labels.numel, moved + labels.nbytes, {"T": x.shape}, (x.dtype,))
