"""Matrix products. M counts the result's columns and N its rows, as cuBLAS does."""

import functools
import math

from apex.pyprof._calls import Call, TensorSpec
from apex.pyprof._costs.elementwise import broadcast
from apex.pyprof._costs.registry import Cost, aten

_RESULT_SIZES = {5: 2, 6: 4, 15: 2}  # by c10's number for float16, float32 and bfloat16


def product(left: TensorSpec, right: TensorSpec, result_size: int | None = None) -> Cost:
    """`left @ right`, for the ranks that `torch.matmul` takes. `result_size` is for a result of another dtype."""
    n, k = (1, *left.shape)[-2:]
    m = right.shape[-1] if len(right.shape) > 1 else 1
    batches = broadcast([left.shape[:-2], right.shape[:-2]])
    b = math.prod(batches)
    params = {**({"B": b} if batches else {}), "M": m, "N": n, "K": k}
    moved = (result_size or left.itemsize) * m * n + left.itemsize * (m * k + n * k)
    return Cost(2 * b * m * n * k, b * moved, params, (left.dtype,))


def bias(result: TensorSpec) -> Cost:
    """A linear layer's addition of its bias to `result`, or the sum that gives the bias's gradient."""
    params = {"M": result.shape[-1], "N": math.prod(result.shape[:-1])}
    return Cost(result.numel, 2 * result.nbytes, params, (result.dtype,))


@aten("_scaled_mm _scaled_mm_v2", "product")
def _scaled(call: Call) -> Cost:
    """The result's dtype is the only integer among the arguments, wherever the release of PyTorch has it."""
    dtype = next((argument for argument in call.args if type(argument) is int), 0)
    return product(call.args[0], call.args[1], _RESULT_SIZES.get(dtype))


@aten("_int_mm", "product")
def _integer(call: Call) -> Cost:
    return product(call.args[0], call.args[1], 4)


def _of_operands(first: int, call: Call) -> Cost:
    return product(*call.args[first : first + 2])


aten("mm bmm mv dot vdot", "product")(functools.partial(_of_operands, 0))
aten("addmm baddbmm addmv _addmm_activation", "product")(functools.partial(_of_operands, 1))
aten("addbmm", "product", whole=True)(functools.partial(_of_operands, 1))
