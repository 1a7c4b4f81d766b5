"""Rotary position embedding. It is linear, so each backward is the adjoint."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apex._ops.rope.layouts import Layout
from apex._ops.rope.twin import rope_torch
from apex._runtime.operation import Operation, Results

MOST_FEATURES = 8192  # a program holds whole heads


class Rope(Operation):
    """On x, four tables, the other fields of a `Layout`, and whether it is the adjoint."""

    name, tensors = "rope", 5
    is_replayed = True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        heads = x.unflatten(1, (2, 1, -1))
        return heads, heads.detach()[:, :1], None, None, None, "sequences", True, (0, 0), False

    def check(self, *arguments: Any) -> tuple[Any, ...]:
        """Making the layout has checked the tensors."""
        return arguments[5:]

    def suits_kernels(self, *arguments: Any) -> bool:
        x, table = arguments[:2]
        return x.numel() > 0 and table.numel() > 0 and x.shape[-1] <= MOST_FEATURES

    def kept(self, tensors: Sequence[Any], results: Results, options: tuple[Any, ...]) -> Results:
        return tensors[1:]

    def twin(self, x: Tensor, *others: Any) -> Tensor:
        *tables, kind, transposed, image_size, adjoint = others
        return rope_torch(x, Layout(kind, tuple(tables), transposed, image_size), adjoint)

    def forward(
        self,
        x: Tensor,
        first: Tensor,
        second: Tensor | None,
        third: Tensor | None,
        fourth: Tensor | None,
        kind: str,
        transposed: bool,
        image_size: Sequence[int],
        adjoint: bool,
    ) -> Results:
        import apex._kernels.elementwise.rope as kernels

        tables = (first, second, third, fourth)
        return (kernels.rope(kind, transposed, image_size, adjoint, x, *tables),)

    def forward_shapes(self, x: Tensor, *others: Any) -> Results:
        *_, transposed, _, _ = others
        if not transposed:
            return (x.new_empty(x.shape),)
        row = x.shape[2] * x.shape[3]
        return (x.new_empty_strided(x.shape, (row, x.shape[0] * row, x.shape[3], 1)),)

    def backward(
        self,
        dy: Tensor,
        first: Tensor,
        second: Tensor | None,
        third: Tensor | None,
        fourth: Tensor | None,
        kind: str,
        transposed: bool,
        image_size: Sequence[int],
        adjoint: bool,
    ) -> Results:
        return self.forward(dy, first, second, third, fourth, kind, transposed, image_size, not adjoint)

    backward_shapes = forward_shapes

    def backward_twin(self, dy: Tensor, *others: Any) -> Results:
        return (self(dy, *others[:-1], not others[-1]),)


ROPE = Rope()


def rope(x: Tensor, layout: Layout, adjoint: bool = False) -> Tensor:
    """Differentiable in `x`, to any order."""
    return ROPE.outputs((x, *layout.tables, layout.kind, layout.transposed, layout.image_size, adjoint))[0]


def forward_into_context(ctx: Any, x: Tensor, layout: Layout) -> Tensor:
    """The body of a Function's `forward`."""
    return ROPE.forward_into(ctx, x, *layout.tables, layout.kind, layout.transposed, layout.image_size, False)


def backward_from_context(ctx: Any, dy: Tensor) -> Any:
    """The body of its `backward`."""
    return ROPE.backward_from(ctx, dy)[0]
