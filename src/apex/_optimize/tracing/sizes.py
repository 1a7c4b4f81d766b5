"""Sizes that may differ from call to call, such as the batch and the length, so that one trace serves them all."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from apex._optimize.tracing.refusal import Refusal

# Two values for each symbol. No two products of them are in the same ratio, so they tell what a size is made of.
EXAMPLES = ((2, 3, 5, 7, 11, 13), (17, 19, 23, 29, 31, 37))


class Term(NamedTuple):
    """The product of a number and some symbols."""

    factor: int
    symbols: tuple[int, ...]


Dim: TypeAlias = int | Term
Shape: TypeAlias = tuple[Dim, ...]


class Condition(NamedTuple):
    """A comparison that the traced code made, and how it came out."""

    compare: Callable[[int, int], bool]
    left: Dim
    right: Dim
    outcome: bool

    def holds(self, values: Sequence[int]) -> bool:
        return self.compare(value_of(self.left, values), value_of(self.right, values)) == self.outcome


def value_of(dim: Dim, values: Sequence[int]) -> int:
    return dim.factor * math.prod(values[symbol] for symbol in dim.symbols) if isinstance(dim, Term) else dim


def values_of(shape: Shape, values: Sequence[int]) -> list[int]:
    return [value_of(dim, values) for dim in shape]


def dim_from(first: int, second: int) -> Dim:
    """The size that has these values in the two examples."""
    if first == second:
        return first
    for count in (1, 2, 3, 4):
        for symbols in itertools.combinations_with_replacement(range(len(EXAMPLES[0])), count):
            term = Term(first // value_of(Term(1, symbols), EXAMPLES[0]), symbols)
            if (value_of(term, EXAMPLES[0]), value_of(term, EXAMPLES[1])) == (first, second):
                return term
    raise Refusal("makes a size that is no product of its inputs' sizes")


class Scope:
    """The values that the symbols have in the traced call, and what its code has asked about them."""

    def __init__(self, values: Sequence[int]) -> None:
        self.values = values
        self.conditions: list[Condition] = []

    def ask(self, compare: Callable[[int, int], bool], left: Dim, right: Dim) -> bool:
        outcome = compare(value_of(left, self.values), value_of(right, self.values))
        if left != right:
            self.conditions.append(Condition(compare, left, right, outcome))
        return outcome

    def shown(self, dim: Dim) -> Any:
        return Size(self, dim) if isinstance(dim, Term) else dim


def dim_of(size: Any) -> Dim:
    if type(size) is Size:
        return size.term
    if type(size) is not int:
        raise Refusal("computes with the size of its batch or sequence")
    return size


def _comparison(compare: Callable[[int, int], bool]) -> Any:
    return lambda self, other: self.scope.ask(compare, self.term, dim_of(other))


def _exact(function: Callable[[int, int], Any]) -> Any:
    """Arithmetic that is allowed where its result is again a product."""

    def method(self: "Size", other: Any) -> Any:
        dims = self.term, dim_of(other)
        return self.scope.shown(dim_from(*(function(*values_of(dims, values)) for values in EXAMPLES)))

    return method


def _divided(dividend: int, divisor: int) -> int:
    if dividend % divisor:
        raise Refusal("divides the size of its batch or sequence")
    return dividend // divisor


class Size(torch.SymInt):
    """What traced code gets for a `Term`. PyTorch's functions accept it in the place of an integer."""

    def __init__(self, scope: Scope, term: Term) -> None:
        self.scope, self.term = scope, term

    @property
    def node(self) -> Any:
        """Every method that is not defined here asks for this."""
        raise Refusal("computes with the size of its batch or sequence")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __bool__(self) -> bool:
        return self != 0

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __mul__ = __rmul__ = _exact(operator.mul)
    __add__ = __radd__ = _exact(operator.add)
    __floordiv__ = _exact(_divided)
    __hash__ = torch.SymInt.__hash__
