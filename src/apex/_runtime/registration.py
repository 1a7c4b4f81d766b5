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
    """An operator returns only new, distinct tensors, so it leaves out None and repeats, which a call puts back."""

    def __init__(
        self, name: str, function: Callable[..., Results], shapes: Callable[..., Results], is_random: bool = False
    ) -> None:
        def run(*arguments: Any) -> list[Tensor]:
            results = _present(function(*[tuple(a) if isinstance(a, list) else a for a in arguments]))
            given = set(map(id, arguments))
            return [result.clone() if id(result) in given else result for result in results]

        run.__signature__ = inspect.signature(function).replace(return_annotation=list[Tensor])  # type: ignore[attr-defined]
        tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.nondeterministic_seeded] * is_random]
        # `custom_op` would add 10 microseconds to each call, and a second to the first.
        _LIBRARY.define(name + torch.library.infer_schema(run, mutates_args=()), tags=tags)
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"apex::{name}", lambda *arguments: _present(shapes(*arguments)), lib=_LIBRARY)
        self.operator, self._shapes = getattr(torch.ops.apex, name).default, shapes

    def __call__(self, *arguments: Any) -> Results:
        return self._with_gaps(self.operator(*arguments), arguments)

    def differentiate(self, flowing: int, save: Callable[..., None], backward: Callable[..., Results]) -> None:
        """For the first `flowing` results. `backward` gives the gradients of the leading arguments."""

        def setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
            results = self._with_gaps(output, inputs)
            ctx.exist = [result is not None for result in results[:flowing]]
            ctx.mark_non_differentiable(*output[sum(ctx.exist) :])
            ctx.set_materialize_grads(flowing == 1)
            save(ctx, inputs, results)

        def gradients(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
            given = iter(grads)
            found = backward(ctx, [next(given) if exists else None for exists in ctx.exist])
            return *found, *tree_map(lambda _: None, ctx.needs_input_grad[len(found) :])

        torch.library.register_autograd(self.operator, gradients, setup_context=setup, lib=_LIBRARY)

    def _with_gaps(self, results: list[Tensor], arguments: Sequence[Any]) -> Results:
        shapes = self._shapes(*arguments)
        pairs = list(zip(_present(shapes), results))
        return [None if empty is None else next(real for other, real in pairs if other is empty) for empty in shapes]


def _present(results: Results) -> list[Tensor]:
    return [
        result
        for i, result in enumerate(results)
        if result is not None and not any(result is earlier for earlier in results[:i])
    ]
