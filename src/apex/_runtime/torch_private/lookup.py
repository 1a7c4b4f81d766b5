"""Finds the private names that only save time, and warns once of each that has gone."""

import functools
import operator
import warnings
from typing import Any

import torch


def find(path: str, root: Any = torch, is_expected: bool = True, otherwise: Any = None) -> Any:
    """The attribute at `path` under the module `root`. Call it at import, so that using the name costs no more."""
    try:
        return operator.attrgetter(path)(root)
    except AttributeError:
        if is_expected:
            note_gone(f"{root.__name__}.{path}")
        return otherwise


@functools.cache
def note_gone(name: str) -> None:
    warnings.warn(f"{name} has gone, so apex takes longer. Its results are the same.", RuntimeWarning, stacklevel=3)
