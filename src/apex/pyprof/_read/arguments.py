"""Makes a `Call` of what an operator's event says about its arguments."""

import functools
import itertools
from typing import Any

from apex.pyprof._calls import DTYPE_WORDS, DTYPES, Call, TensorSpec
from apex.pyprof._costs.launches import OURS
from apex.pyprof._costs.movement import COLLECTIVE_RECORD
from apex.pyprof._literals import LITERAL_ERRORS, read_literal

_DTYPES = {in_trace: dtype for dtype, (_, _, in_trace) in DTYPES.items()}
_DTYPES |= dict.fromkeys(("long", "long long", "__int64"), "int64") | {"short": "int16"}  # other compilers' names
_WORDS = {"True": True, "False": False}
_OLD_SCALARS = ("Int", "Double", "Bool", "String", "Device")  # PyTorch 1.9's
_LAUNCH_KEYS = ("Parameters", "Constants", "Elements")


class CallReader:
    """Equal calls become one object, since every step of a run repeats them."""

    def __init__(self) -> None:
        self._calls: dict[str, Call] = {}
        self._latest_dtype: dict[tuple[int, ...], str] = {}

    def read(self, name: str, facts: dict[str, Any]) -> Call:
        """Arguments that make no sense are left out: the operator's time is still worth having."""
        try:
            return self._read(name, facts)
        except (*LITERAL_ERRORS, LookupError, AttributeError, OverflowError):
            return Call(name)

    def _read(self, name: str, facts: dict[str, Any]) -> Call:
        if name == COLLECTIVE_RECORD:
            word = facts["dtype"].lower()  # NCCL's record has c10's name
            dtype = DTYPE_WORDS.get(word, word)
            return Call(name, tuple(TensorSpec((facts[f"{side} msg nelems"],), dtype) for side in ("In", "Out")))
        shapes, texts = facts.get("Input Dims") or facts.get("Input dims") or (), facts.get("Concrete Inputs") or ()
        kinds = facts.get("Input type") or [None if shape else "" for shape in shapes]  # PyTorch 1.8 has none
        listed = self._dtype_of_list(shapes[kinds.index("TensorList")]) if "TensorList" in kinds else ""
        launch = [facts.get(key) for key in _LAUNCH_KEYS] if name.startswith(OURS) else None
        key = f"{name}{shapes}{kinds}{texts}{listed}{launch}"
        if (call := self._calls.get(key)) is None:
            triples = zip(shapes, kinds, itertools.chain(texts, itertools.repeat("")))
            arguments = tuple(_argument(*triple, listed) for triple in triples)
            call = self._calls[key] = Call(name, arguments, _launch_keywords(*launch) if launch else {})
        for argument in call.args[2::-1]:
            if type(argument) is TensorSpec:
                self._latest_dtype[argument.shape] = argument.dtype
        return call

    def _dtype_of_list(self, shapes: list[list[int]]) -> str:
        """A trace gives none, so it is that of the latest tensor with the shape of the list's first."""
        return self._latest_dtype.get(tuple(shapes[0]), "float32") if shapes else "float32"


def _argument(shape: Any, kind: str | None, text: str, listed: str) -> Any:
    if kind is None:
        return TensorSpec(tuple(map(int, shape)), "")
    if kind == "TensorList":
        return [_listed_tensor(tuple(item), listed) for item in shape]
    if kind == "ScalarList":
        return tuple(map(_scalar, text.strip("[]").split(","))) if text.strip("[]") else ()
    if kind in ("", "Scalar", "GenericList", "None") or (kind in _OLD_SCALARS and not shape):
        return _scalar(text)
    return TensorSpec(tuple(map(int, shape)), _DTYPES.get(kind) or kind.removeprefix("c10::").lower())


@functools.lru_cache(maxsize=1024)
def _listed_tensor(shape: tuple[Any, ...], dtype: str) -> TensorSpec:
    return TensorSpec(tuple(map(int, shape)), dtype)


def _scalar(text: str) -> Any:
    text = text.strip()
    for convert in (int, float):
        try:
            return convert(text)
        except ValueError:
            continue
    return _WORDS.get(text, text or None)


def _launch_keywords(parameters: Any, constants: Any, elements: Any) -> dict[str, Any]:
    if constants is None:
        return {}
    return {**read_literal(constants), "Parameters": str(parameters), "Elements": elements}
