"""What the engine needs to know about an operation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

Scalar = float | Tensor  # a tensor has one element, and is not copied from a GPU to the host
Columns = Sequence[Any]  # lists of tensors, of which the i-th ones belong together; None for a list that is absent
Outcome = tuple[Columns, Sequence[Tensor]]


@dataclass(frozen=True, eq=False)
class Rule:
    """An elementwise rule, as the name of its function in `_kernels.multi_tensor_rules` and as its PyTorch twin.

    `twin(columns, *scalars, *per_tensor_vectors)` gets the lists in `reads`, dense, laid out alike and in float32 or
    float64. It may overwrite those in `writes` or `scratch`. It returns the new values of all lists, and a vector for
    each of the `measured` quantities: per tensor, the 2-norm for "norm" and the largest magnitude otherwise.
    "finite" only serves to set a flag.
    """

    kernel: str
    twin: Callable[..., Outcome]
    reads: tuple[int, ...]
    writes: tuple[int, ...] = ()
    scratch: tuple[int, ...] = ()
    measure: Literal["norm", "peak", "finite"] | None = None
    measured: int = 1
    has_temporaries: bool = True  # in the twin; without any, it can take all tensors at once


class Measures(NamedTuple):
    """`each` is (measured, tensors) and `total` is (measured,). One that was not asked for is None."""

    each: Any
    total: Any
