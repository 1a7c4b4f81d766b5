"""Costs for NVIDIA Apex's files, which record only the forward call, as Python saw it."""

import math
from collections.abc import Sequence
from typing import Any

from apex.pyprof._calls import DTYPE_WORDS, Call, TensorSpec
from apex.pyprof._costs.convolution import convolution
from apex.pyprof._costs.elementwise import mse_loss
from apex.pyprof._costs.movement import cast, embedding
from apex.pyprof._costs.products import bias, product
from apex.pyprof._costs.registry import Cost, Formula, formula_for
from apex.pyprof._kernel_names import PRODUCT_MARKS, has_mark

# Python's name: the operators, forward and backward, whose formulas take the same first argument
_OPERATORS = {
    **{name: (name, f"{name}_backward") for name in ("gelu", "silu")},
    **dict.fromkeys(("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "prelu", "rrelu"), ("relu", "elu_backward")),
    **dict.fromkeys(("hardtanh", "threshold", "softplus", "softsign", "logsigmoid"), ("relu", "elu_backward")),
    **{name: (f"_{name}", f"_{name}_backward_data") for name in ("softmax", "log_softmax")},
    **{f"{kind}_norm": (f"native_{kind}_norm", f"native_{kind}_norm_backward") for kind in ("batch", "layer", "group")},
    "dropout": ("native_dropout", "native_dropout_backward"),
}
_SYNONYMS = {"contiguous": "clone", "truediv": "div", "mod": "remainder", "and": "bitwise_and", "or": "bitwise_or"}
_GATES = {"LSTMCell": 4, "GRUCell": 3}


def old_formulas(call: Call, is_backward: bool, kernels: Sequence[str]) -> list[tuple[str, Formula | None]]:
    """An operator's name and formula for each kernel of `call`. Kernels that get the same object share one cost."""
    op = _plain_name(call.op)
    if call.mod in _GATES or op in ("linear", "mm", "addmm", "bmm", "matmul"):
        return _of_products(op, call.mod in _GATES, is_backward, kernels)
    if op in ("conv1d", "conv2d", "conv3d"):
        forward, weights = [(op, Formula(_convolution, "convolution")) for _ in range(2)]
        other = ("bias", Formula(_convolution_bias, "pointwise"))
        is_bias = [has_mark(name, ("elementwise", "reduce_kernel", "op_generic_tensor", "bias")) for name in kernels]
        return [other if b else weights if "wgrad" in name.lower() else forward for name, b in zip(kernels, is_bias)]
    return [(op, _single_formula(op, is_backward))] * len(kernels)


def _plain_name(op: str) -> str:
    name = op.strip("_")
    if op.startswith("__") and name[1:] in ("add", "sub", "mul", "div", "truediv", "pow", "matmul"):
        name = name[1:]  # reflected or in place
    return _SYNONYMS.get(name, name)


def _bound(call: Call, names: str) -> dict[str, Any]:
    return {**dict(zip(names.split(), call.args)), **call.keywords}


def _single_formula(op: str, is_backward: bool) -> Formula | None:
    def of_embedding(call: Call) -> Cost:
        given = _bound(call, "input weight")
        return embedding(given["input"], given["weight"], is_backward)

    def of_mse_loss(call: Call) -> Cost:
        given = _bound(call, "input target size_average reduce reduction")
        return mse_loss(given["input"], given.get("reduction", "mean"), is_backward)

    def of_cast(call: Call) -> Cost:
        named = [a.dtype if type(a) is TensorSpec else str(a) for a in (*call.args[1:], *call.keywords.values())]
        dtypes = [name.removeprefix("torch.") for name in named if any(d in name for d in DTYPE_WORDS.values())]
        return cast(call.args[0], DTYPE_WORDS.get(op) or (*dtypes, call.args[0].dtype)[0])

    special = {"embedding": of_embedding, "mse_loss": of_mse_loss, "adam": _adam}
    if function := of_cast if op in (*DTYPE_WORDS, "to", "type", "type_as") else special.get(op):
        return Formula(function, "loss" if op == "mse_loss" else "copy")
    name = f"aten::{_OPERATORS[op][is_backward] if op in _OPERATORS else op}"
    if (formula := formula_for(name)) is None:
        return None
    inner = formula.function
    return formula._replace(function=lambda call: inner(Call(name, (*call.args, *call.keywords.values()))))


def _adam(call: Call) -> Cost:
    weight, copy, _, _, gradient = call.args[:5]
    moved = 6 * weight.nbytes + weight.numel * gradient.itemsize * (2 if copy.numel else 1)
    return Cost(0, moved, {"T": weight.shape}, (weight.dtype, gradient.dtype))


def _convolution(call: Call) -> Cost:
    given = _bound(call, "input weight bias stride padding dilation groups")
    given.pop("bias", None)
    return convolution(given.pop("input"), **given)


def _convolution_bias(call: Call) -> Cost:
    cost = _convolution(call)
    positions = math.prod(cost.params.get(letter, 1) for letter in "NOPQ")
    return bias(TensorSpec((positions, cost.params["K"]), cost.dtypes[0]))


def _of_products(op: str, is_cell: bool, is_backward: bool, kernels: Sequence[str]) -> list[tuple[str, Formula | None]]:
    """The order of the kernels is all that tells the products of one call apart."""

    def nth(turn: int) -> tuple[str, Formula]:
        return op, Formula(lambda call: _cell(call, turn) if is_cell else _product(call, op, turn), "product")

    is_product = [has_mark(name, PRODUCT_MARKS) for name in kernels]
    if not any(is_product) and op != "linear" and not is_cell:
        return [nth(is_backward)] * len(kernels)
    rest = ("bias", Formula(_linear_bias, "pointwise")) if op == "linear" else (op, None)
    found: list[tuple[str, Formula | None]] = []
    turns = [nth(0), nth(1)] if is_cell else [nth(1), nth(2)] if is_backward else [nth(0)]
    seen = 0
    for name, counts in zip(kernels, is_product):
        seen += counts
        is_tail = seen and "splitk" in name.lower()
        found.append(turns[min(seen, len(turns)) - 1] if counts or is_tail else rest)
    return found


def _linear_operands(call: Call) -> tuple[TensorSpec, TensorSpec]:
    given = _bound(call, "input weight")
    x, weight = given["input"], given["weight"]
    return TensorSpec((math.prod(x.shape[:-1]), x.shape[-1]), x.dtype), TensorSpec(weight.shape[::-1], x.dtype)


def _linear_bias(call: Call) -> Cost:
    x, weight = _linear_operands(call)
    return bias(TensorSpec((x.shape[0], weight.shape[1]), x.dtype))


def _product(call: Call, op: str, turn: int) -> Cost:
    """Turn 0 is forward, 1 the input's gradient and 2 the weight's."""
    left, right = _linear_operands(call) if op == "linear" else call.tensors[op == "addmm" :][:2]
    cost = product(left, right)
    if op == "matmul":
        return cost._replace(params={"A": left.shape, "B": right.shape})
    m, n, k = (cost.params[letter] for letter in "MNK")
    return cost._replace(params={**cost.params, **dict(zip("MNK", ((m, n, k), (k, n, m), (k, m, n))[turn]))})


def _cell(call: Call, turn: int) -> Cost:
    x, hidden = call.tensors[:2]
    operand = (x, hidden)[turn]
    cost = product(operand, TensorSpec((operand.shape[-1], _GATES[call.mod] * hidden.shape[-1]), x.dtype))
    return cost._replace(params={"gemm": ("layer", "recur")[turn], **cost.params})
