"""Makes a pass on the kernels an operator `torch.ops.apex.NAME`, which torch.compile keeps whole."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

Results = Sequence[Tensor | None]

_LIBRARY = torch.library.Library("apex", "FRAGMENT")


class Registered:
    """An operator returns only tensors, so it leaves out the results that are None, and a call puts them back."""

    def __init__(self, name: str, function: Callable[..., Results], shapes: Callable[..., Results]) -> None:
        def run(*arguments: Any) -> list[Tensor]:
            return _present(function(*[tuple(a) if isinstance(a, list) else a for a in arguments]))

        run.__signature__ = inspect.signature(function).replace(return_annotation=list[Tensor])  # type: ignore[attr-defined]
        # `custom_op` would add 10 microseconds to each call, and a second to the first.
        _LIBRARY.define(name + torch.library.infer_schema(run, mutates_args=()), tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"apex::{name}", lambda *arguments: _present(shapes(*arguments)), lib=_LIBRARY)
        self.operator, self._shapes = getattr(torch.ops.apex, name).default, shapes

    def __call__(self, *arguments: Any) -> Results:
        return self._with_gaps(self.operator(*arguments), arguments)

    def differentiate(self, save: Callable[..., None], backward: Callable[[Any, Tensor], Results]) -> None:
        """For the first result. `backward` gives the gradients of the leading arguments."""

        def setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
            ctx.mark_non_differentiable(*output[1:])
            save(ctx, inputs, self._with_gaps(output, inputs))

        def gradients(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
            found = backward(ctx, grads[0])
            return *found, *tree_map(lambda _: None, ctx.needs_input_grad[len(found) :])

        torch.library.register_autograd(self.operator, gradients, setup_context=setup, lib=_LIBRARY)

    def _with_gaps(self, results: list[Tensor], arguments: Sequence[Any]) -> Results:
        found = iter(results)
        return [None if empty is None else next(found) for empty in self._shapes(*arguments)]


def _present(results: Results) -> list[Tensor]:
    return [result for result in results if result is not None]
