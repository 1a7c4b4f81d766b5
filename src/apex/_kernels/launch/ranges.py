"""Shows each launch to a running profiler as an operator `apex::NAME`, with what `apex.pyprof` needs to cost it."""

from collections.abc import Sequence
from typing import Any

import torch

from apex._runtime.torch_private.profiling import operator_range


def stands_for(table: torch.Tensor, elements: int) -> None:
    """Note that kernels reach lists of this many elements through `table`, which their arguments do not show."""
    vars(table)["listed_elements"] = elements


def describe_constants(constants: dict[str, Any]) -> str:
    return repr({name: _literal(value) for name, value in constants.items() if name.isupper()})


def launch_range(kernel: str, names: Sequence[str], arguments: Sequence[Any], constants: str) -> Any:
    """A context manager. The profiler keeps the arguments only if it records shapes."""
    kept, values, facts = [], [], dict[str, Any](Constants=constants)
    for name, argument in zip(names, arguments):
        for value in argument if type(argument) is tuple else (argument,):
            if value is not None and type(value) is not float:
                kept += [name]
                values += [value]
                if type(value) is not int and "listed_elements" in value.__dict__:
                    facts["Elements"] = value.listed_elements
    facts["Parameters"] = " ".join(kept)
    return operator_range(f"apex::{kernel.lstrip('_')}", values, facts)


def _literal(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_literal, value))
    if value is None or isinstance(value, (int, str)):
        return value
    return value.fn.__name__ if hasattr(value, "fn") else str(value)  # a rule, or a dtype
