"""The rotary embedding as an operation, on (q, k, q_weight, k_weight, cos, sin) and the options of `settle`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.rotary.settings import Settings, settle
from apex._ops.rotary.twin import rotary_backward_torch, rotary_torch
from apex._runtime.operation import Operation, Results

MOST_FEATURES = 4096  # a program holds whole heads


class Rotary(Operation):
    """Its results are q and k, turned. Tables that need a gradient get it from autograd, through the twin."""

    name, tensors, differentiable, shown, flowing = "rotary", 6, 4, 2, 2
    is_replayed = True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        x = torch.cat((x, x.flip(1)), 1)
        q, cos = x.unflatten(1, (-1, 16))[None].transpose(1, 2), x.detach()[:, :16]
        return q, q[:, :1], x[0, :16], x[1, :16], cos, cos.sin(), False, 1, True, 1e-6, True, None

    def check(self, *arguments: Any) -> Settings:
        return settle(*arguments)

    def suits_kernels(self, *arguments: Any) -> bool:
        q, k = arguments[:2]
        fits = q.numel() > 0 and (k is None or k.numel() > 0) and q.shape[3] <= MOST_FEATURES
        return fits and self.is_lean(*arguments) and Settings(*arguments[6:]).output_dtype != torch.float64

    def is_lean(self, *arguments: Any) -> bool:
        cos, sin = arguments[4:6]
        return not (cos.requires_grad or sin.requires_grad)

    def kept(self, tensors: Sequence[Any], results: Results, options: tuple[Any, ...]) -> Results:
        eps = options[2]
        return (None, None, None, None, tensors[4], tensors[5]) if eps is None else tensors

    def twin(self, q: Tensor, k: Any, q_weight: Any, k_weight: Any, cos: Tensor, sin: Tensor, *options: Any) -> Results:
        settings = Settings(*options)
        return (
            rotary_torch(q, q_weight, cos, sin, settings.q_order, settings),
            None if k is None else rotary_torch(k, k_weight, cos, sin, settings.k_order, settings),
        )

    def forward_twin(self, *arguments: Any) -> Results:
        """Not as views, which could not be changed in place once a Function had returned them."""
        return [None if y is None else y.detach() for y in self.twin(*arguments)]

    def forward(
        self,
        q: Tensor,
        k: Tensor | None,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        interleaved: bool,
        heads_dim: int,
        eps: float | None,
        one_plus: bool,
        q_order: Sequence[int],
        k_order: Sequence[int],
        q_dtype: torch.dtype,
        k_dtype: torch.dtype,
        output_dtype: torch.dtype,
    ) -> Results:
        options = (interleaved, heads_dim, eps, one_plus, q_order, k_order, output_dtype, output_dtype)
        import apex._kernels.rotary.forward as kernels

        return kernels.rotate(q, k, q_weight, k_weight, cos, sin, *options, False)

    def forward_shapes(self, q: Tensor, k: Tensor | None, *others: Any) -> Results:
        settings = Settings(*others[4:])
        return _empty(q, settings.q_order, settings.output_dtype), _empty(k, settings.k_order, settings.output_dtype)

    def backward(
        self,
        q_grad: Tensor | None,
        k_grad: Tensor | None,
        q: Tensor | None,
        k: Tensor | None,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        interleaved: bool,
        heads_dim: int,
        eps: float | None,
        one_plus: bool,
        q_order: Sequence[int],
        k_order: Sequence[int],
        q_dtype: torch.dtype,
        k_dtype: torch.dtype,
        output_dtype: torch.dtype,
        wanted: Sequence[bool],
    ) -> Results:
        q_grad, k_grad = _needed(q_grad, k_grad, wanted)
        if q_grad is None:
            if k_grad is None:
                return None, None, None, None
            # The kernels can do without their second tensor, so k goes first.
            of_k = (interleaved, heads_dim, eps, one_plus, k_order, k_order, k_dtype, k_dtype, output_dtype)
            wanted = (wanted[1], False, wanted[3], False)
            alone: tuple[Any, ...] = (k_grad, None, k, None, k_weight, None, cos, sin, *of_k, wanted)
            dk, _, dweight, _ = self.backward(*alone)
            return None, dk, None, dweight
        if eps is None:
            from apex._kernels.rotary.forward import rotate

            options = (interleaved, heads_dim, eps, one_plus, q_order, k_order)
            return *rotate(q_grad, k_grad, None, None, cos, sin, *options, q_dtype, k_dtype, True), None, None
        import apex._kernels.rotary.backward as kernels

        assert q is not None
        tensors = q_grad, k_grad, q, k, q_weight, k_weight, cos, sin
        return kernels.backward(*tensors, interleaved, heads_dim, eps, one_plus, q_order, k_order, tuple(wanted[2:]))

    def backward_shapes(self, q_grad: Tensor | None, k_grad: Tensor | None, *others: Any) -> Results:
        weights, settings, wanted = others[2:4], Settings(*others[6:-1]), others[-1]
        grads = _needed(q_grad, k_grad, wanted)
        return (
            _empty(grads[0], settings.q_order, settings.q_dtype),
            _empty(grads[1], settings.k_order, settings.k_dtype),
            *[
                weight.new_empty(weight.shape) if is_wanted and weight is not None and grad is not None else None
                for grad, weight, is_wanted in zip(grads, weights, wanted[2:])
            ],
        )

    def backward_twin(self, q_grad: Tensor | None, k_grad: Tensor | None, *others: Any) -> Results:
        (q, k, q_weight, k_weight, cos, sin), settings = others[:6], Settings(*others[6:])
        (dq, dq_weight), (dk, dk_weight) = (
            (None, None) if grad is None else rotary_backward_torch(grad, x, weight, cos, sin, order, dtype, settings)
            for grad, x, weight, order, dtype in (
                (q_grad, q, q_weight, settings.q_order, settings.q_dtype),
                (k_grad, k, k_weight, settings.k_order, settings.k_dtype),
            )
        )
        return dq, dk, dq_weight, dk_weight


ROTARY = Rotary()


def _needed(q_grad: Tensor | None, k_grad: Tensor | None, wanted: Sequence[bool]) -> Results:
    """The incoming gradients, but None for one whose input and weight are both frozen."""
    return q_grad if wanted[0] or wanted[2] else None, k_grad if wanted[1] or wanted[3] else None


def _empty(like: Tensor | None, order: Sequence[int], dtype: torch.dtype) -> Tensor | None:
    return None if like is None else torch.empty_permuted(like.shape, list(order), dtype=dtype, device=like.device)
