"""The FP16_Optimizer that BERT scripts of 2019 import."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from apex._distributed.flat import flat_views
from apex._mixed_precision import gradients
from apex._mixed_precision.masters import Masters
from apex._ops.multi_tensor import Plan, Scalar
from apex.optimizers._flat_groups import FlatGroups
from apex.optimizers._fused_wrapper import FusedWrapper


class FP16_Optimizer(FusedWrapper):
    """`apex.contrib.optimizers.FP16_Optimizer`, with each group's masters end to end in one tensor."""

    _is_flat = True

    @property
    def fp32_groups_flat(self) -> list[Tensor]:
        """The masters of each group, as one vector."""
        return [group["params"][0] for group in self.param_groups]

    def _make_groups(self, fp16_groups: list[list[Tensor]], masters: Masters) -> FlatGroups:
        return FlatGroups(self._inner, fp16_groups)

    def _gradients_of(self, params: list[Tensor]) -> list[Any]:
        grads = [p.grad for p in params if p.grad is not None]
        if not grads:
            return [None]
        dtype = functools.reduce(torch.promote_types, {grad.dtype for grad in grads})
        flat = grads[0].new_empty(sum(p.numel() for p in params), dtype=dtype)
        gradients.flatten_into(flat, params)
        return [flat]

    def _step_inner(self, grads: list[list[Any]], overflow: Tensor, scale: Scalar, norms: list[Tensor]) -> None:
        def outputs() -> list[list[Any]]:
            return [[None if flat is None else torch.empty_like(flat)] for (flat,) in grads]

        self._groups.masters.copy_to_model(copying := Plan())
        with self._holding_idle_parameters():
            self._update_masters(grads, outputs, overflow, scale, norms, None)
        copying.run()

    @contextlib.contextmanager
    def _holding_idle_parameters(self) -> Iterator[None]:
        """A flat master moves as a whole, so the parts of parameters without a gradient are put back afterwards."""
        held = []
        for flat, params in zip(self.fp32_groups_flat, self.fp16_groups):
            idle = [index for index, p in enumerate(params) if p.grad is None]
            if 0 < len(idle) < len(params):
                state = [v for v in self.state.get(flat, {}).values() if torch.is_tensor(v) and v.shape == flat.shape]
                for tensor in (flat, *state):
                    views = flat_views(tensor, params)
                    held += [(views[index], views[index].clone()) for index in idle]
        yield
        for view, before in held:
            view.copy_(before)
