"""A call and its arguments, as formulas see them, and the `marker` text that stands for it in files."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from apex.pyprof._literals import LITERAL_ERRORS, read_literal

# dtype: its name in the Params column, its bytes, and its name in a trace
DTYPES = {
    "float16": ("fp16", 2, "c10::Half"),
    "bfloat16": ("bf16", 2, "c10::BFloat16"),
    "float32": ("fp32", 4, "float"),
    "float64": ("fp64", 8, "double"),
    "float8": ("fp8", 1, "c10::Float8"),
    "int8": ("int8", 1, "signed char"),
    "uint8": ("uint8", 1, "unsigned char"),
    "int16": ("int16", 2, "short int"),
    "uint16": ("uint16", 2, "short unsigned int"),
    "int32": ("int32", 4, "int"),
    "uint32": ("uint32", 4, "unsigned int"),
    "int64": ("int64", 8, "long int"),
    "uint64": ("uint64", 8, "long unsigned int"),
    "bool": ("bool", 1, "bool"),
    "complex32": ("complex32", 4, "c10::complex<c10::Half>"),
    "complex64": ("complex64", 8, "c10::complex<float>"),
    "complex128": ("complex128", 16, "c10::complex<double>"),
}
# The names of Tensor's casts, which are also c10's in lower case.
DTYPE_WORDS = {
    **{"half": "float16", "float": "float32", "double": "float64", "bfloat16": "bfloat16", "bool": "bool"},
    **{"byte": "uint8", "char": "int8", "short": "int16", "int": "int32", "long": "int64"},
}
MOST_DIMENSIONS = 64


def _facts(dtype: str) -> tuple[str, int, str]:
    return DTYPES.get("float8" if dtype.startswith("float8") else dtype, (dtype, 0, dtype))


def short_dtype(dtype: str) -> str:
    return _facts(dtype)[0]


def itemsize(dtype: str) -> int:
    """0 for a dtype that is not known."""
    return _facts(dtype)[1]


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """What a trace tells of a tensor. `dtype` is a name such as "float16", or empty if it is not told."""

    shape: tuple[int, ...]
    dtype: str

    def __post_init__(self) -> None:
        if len(self.shape) > MOST_DIMENSIONS or not all(type(n) is int and abs(n) < 2**63 for n in self.shape):
            raise ValueError("a tensor's shape is not a short list of integers")

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return itemsize(self.dtype)

    @property
    def nbytes(self) -> int:
        """The bytes of all elements."""
        return self.numel * self.itemsize


@dataclass(frozen=True, eq=False)
class Call:
    """An operator and its arguments, as a formula gets them.

    `name` is the trace's: "aten::mm", an autograd Function's class, or "Owner.name" for what `wrap` has wrapped.
    An argument is a `TensorSpec`, a list of them, a tuple of other values, a number, a string, or None if not recorded.
    """

    name: str
    args: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)
    mod: str = ""  # with `op`, set only if the call came from a marker
    op: str = ""

    @property
    def tensors(self) -> list[TensorSpec]:
        """All tensor arguments, those in lists included."""
        values = (*self.args, *self.keywords.values())
        return [t for v in values for t in (v if type(v) is list else (v,)) if type(t) is TensorSpec]

    @functools.cached_property
    def described_arguments(self) -> str:
        """A description of each argument, as the text of one list."""
        named = [*(("", value) for value in self.args), *self.keywords.items()]
        return ascii([_describe(name, value) for name, value in named])


class Marker(NamedTuple):
    """A call under the Module and Op that it is shown with."""

    mod: str
    op: str
    call: Call

    def __str__(self) -> str:
        return f"{{'mod': {self.mod!a}, 'op': {self.op!a}, 'args': {self.call.described_arguments}}}"


def _describe(name: str, value: Any) -> dict[str, Any]:
    if type(value) is TensorSpec:
        return {"name": name, "type": "tensor", "shape": value.shape, "dtype": value.dtype}
    kind = type(value).__name__
    if type(value) in (list, tuple):
        value = [_describe("", item) for item in value]
    elif type(value) is float and not math.isfinite(value):
        value = str(value)  # which has no literal
    return {"name": name, "type": kind, "value": value}


def _value(argument: dict[str, Any]) -> Any:
    if argument["type"] == "tensor":
        return TensorSpec(tuple(argument["shape"]), str(argument["dtype"]).removeprefix("torch."))
    value: Any = argument.get("value")
    if type(value) not in (list, tuple):
        return value if type(value) in (bool, int, float, str) else None
    items = [_value(item if type(item) is dict else {"type": "", "value": item}) for item in value]
    return items if items and all(type(item) is TensorSpec for item in items) else tuple(items)


@functools.lru_cache(maxsize=4096)
def read_marker(text: str) -> Call | None:
    """None if `text` is not the literal of a call."""
    try:
        marker = read_literal(text)
        mod, op, arguments = str(marker["mod"]), str(marker["op"]), marker["args"]
        positional = tuple(_value(a) for a in arguments if not a["name"])
        return Call(f"{mod}.{op}", positional, {str(a["name"]): _value(a) for a in arguments if a["name"]}, mod, op)
    except (*LITERAL_ERRORS, KeyError):
        return None
