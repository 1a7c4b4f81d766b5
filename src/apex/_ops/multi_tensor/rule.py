"""What the engine needs to know about an operation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from apex._ops.multi_tensor.workspace import Workspace

Scalar = float | Tensor  # a tensor has one element, and is not copied from a GPU to the host
Columns = Sequence[Any]  # lists of tensors, of which the i-th ones belong together; None for a list that is absent
Outcome = tuple[Columns, Sequence[Tensor]]


def beside(other: Scalar, scalar: Scalar) -> Scalar:
    """`scalar`, where it can be combined with `other`. A model may span several devices."""
    return scalar.to(other.device) if isinstance(scalar, Tensor) and isinstance(other, Tensor) else scalar


class Work(list[Any]):
    """The lists as a twin gets them, and the source of its temporaries."""

    def __init__(self, columns: Columns, model: list[Tensor], dtype: torch.dtype, space: Workspace) -> None:
        super().__init__(columns)
        self._model, self._dtype, self._space = model, dtype, space

    def spare(self) -> list[Tensor]:
        """One more list like the others, with nothing in it yet."""
        return [self._space.like(tensor, self._dtype) for tensor in self._model]

    def as_tensor(self, number: Scalar) -> Tensor:
        """0-dim, in float32."""
        return self._space.scalar(self._model[0].device).fill_(number)


@dataclass(frozen=True, eq=False)
class Rule:
    """An elementwise rule, as the name of its function in `_kernels.multi_tensor.rules` and as its PyTorch twin.

    `twin(work, *scalars, *per_tensor_vectors)` gets the lists in `reads`, dense, laid out alike and in float32 or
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
    spares: int = 0  # how many the twin may take. It makes no other tensor of that size
    computes: bool = True  # if not, the twin gets the lists in their own dtypes, and no copy is made


class Measures(NamedTuple):
    """`each` is (measured, tensors) and `total` is (measured,). One that was not asked for is None."""

    each: Any
    total: Any
