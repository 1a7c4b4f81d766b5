"""The formulas, by the name of their operator."""

import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from apex.pyprof._calls import Call

MATRIX_FAMILIES = ("product", "convolution", "attention")  # those that Tensor Cores can serve
MOST_WORK = 2**100  # more comes only from a damaged file, and would overflow a float


class Cost(NamedTuple):
    """The work of one call, by its algorithm: FLOPs, of which a multiply-add is 2, and bytes read and written.

    `params` and `dtypes` fill the Params column. The first dtype chooses the peak.
    """

    flops: int
    bytes: int
    params: Mapping[str, Any] = {}
    dtypes: tuple[str, ...] = ()


UNKNOWN = Cost(0, 0)
Function = Callable[[Call], Cost]


class Formula(NamedTuple):
    """A `whole` formula also covers the operators that its own calls."""

    function: Function
    family: str
    whole: bool = False


FORMULAS: dict[str, Formula] = {}
BY_PREFIX: dict[str, Formula] = {}


def formula_for(name: str) -> Formula | None:
    return FORMULAS.get(name) or next((f for prefix, f in BY_PREFIX.items() if name.startswith(prefix)), None)


def aten(names: str, family: str, whole: bool = False) -> Callable[[Function], Function]:
    """Registers a formula for operators whose names are separated by spaces, and for their in-place forms."""

    def register(function: Function) -> Function:
        for name in names.split():
            FORMULAS[f"aten::{name}"] = FORMULAS[f"aten::{name}_"] = Formula(function, family, whole)
        return function

    return register


def register_formula(name: str, formula: Function, *, matrix: bool = False) -> None:
    """Cost the operator `name`, with all that it calls, by `formula(call) -> Cost`.

    `name` is as in the trace ("mylib::op", "MyFunction", "MyFunctionBackward"), or "Owner.name" for a callable given
    to `nvtx.wrap`. `matrix` says that Tensor Cores can do the work.
    """
    if not isinstance(name, str) or not callable(formula):
        raise TypeError(f"register_formula takes an operator's name and a function, not {name!r} and {formula!r}.")

    def checked(call: Call) -> Cost:
        try:
            flops, size, params, dtypes = formula(call)
            shown = {str(key): value if type(value) is int else str(value) for key, value in params.items()}
            return Cost(operator.index(flops), operator.index(size), shown, tuple(dtypes) or uncosted(call).dtypes)
        except Exception as error:
            warnings.warn(
                f"the formula for {name} failed, so its cost is unknown: {error!r}", RuntimeWarning, stacklevel=1
            )
            return uncosted(call)

    FORMULAS[name] = Formula(checked, "product" if matrix else "custom", whole=True)


def uncosted(call: Call) -> Cost:
    """No work, but the call's shapes and dtypes for the Params column."""
    tensors = call.tensors
    params = {"T": [t.shape for t in tensors]} if tensors else {}
    return Cost(0, 0, params, tuple(dict.fromkeys(t.dtype for t in tensors)))


def cost_of(call: Call, function: Function | None) -> Cost:
    """Never fails: a trace may lack shapes, or come from a PyTorch whose operator takes other arguments."""
    try:
        cost = function(call) if function else UNKNOWN
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        cost = UNKNOWN
    is_sound = all(type(count) is int and 0 <= count < MOST_WORK for count in cost[:2])
    return cost if is_sound and cost is not UNKNOWN else uncosted(call)
