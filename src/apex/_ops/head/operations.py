"""The head's two operations, on (x, weight, bias, target, class weights) and the fields of `Options`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.head import passes
from apex._ops.head.checks import settle
from apex._ops.head.sweep import Options, Unscaled, empty_gradients, scaled, sweep
from apex._ops.head.twin import head_torch
from apex._runtime.autograd import gradients_through
from apex._runtime.operation import Operation, Results
from apex._runtime.torch_private import holds_its_values, materialised

_NOTHING = (False, False, False)


def _kernels() -> Any:
    import apex._kernels.row_softmax.head as kernels

    return kernels


def _example(x: Tensor) -> tuple[Any, ...]:
    labels = torch.arange(x.shape[0], device=x.device) % 5 - 1
    weight = torch.cat((x[:4], x[:4].cos())) * x.shape[1] ** -0.5
    return x, weight, x[0, :8], labels, x.detach()[1, :8].abs() + 1, 0.5, 3.0, 0.1, 0.01


def _empty_like_each(tensors: Sequence[Any], wanted: Sequence[bool]) -> Results:
    return [t.new_empty(t.shape) if wants and t is not None else None for t, wants in zip(tensors[:3], wanted)]


class HeadLoss(Operation):
    """The mean or the sum of the losses, and the z-loss within it.

    Forward makes the gradients too, but for one factor. That spares backward a second product for the logits.
    """

    name, tensors, differentiable, shown, is_opaque = "head_loss", 5, 3, 2, True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        return *_example(x), False, -1, None, "", True, True, (True, True, True)

    def check(self, *arguments: Any) -> tuple[Any, ...]:
        return *settle(arguments[:5], arguments[5:-2]), *arguments[-2:]

    def twin(self, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        options, is_mean = Options(*arguments[5:-2]), arguments[-2]
        losses, z_losses, _, weights = head_torch(arguments[:5], options)
        mass = weights.sum() if is_mean else 1
        return losses.sum() / mass, z_losses.detach().sum() / mass if options.z_loss else None

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weights: Tensor | None,
        scale: float,
        cap: float,
        smoothing: float,
        z_loss: float,
        with_entropy: bool,
        ignored: int,
        dtype: torch.dtype,
        group: str,
        skips: bool,
        has_few_chunks: bool,
        is_mean: bool,
        needed: Sequence[bool],
    ) -> Results:
        options = Options(scale, cap, smoothing, z_loss, with_entropy, ignored, dtype, group, skips, has_few_chunks)
        return self._forward(_kernels(), (x, weight, bias, target, class_weights), options, is_mean, needed)

    def forward_twin(self, *arguments: Any) -> Results:
        return self._forward(passes, arguments[:5], Options(*arguments[5:-2]), *arguments[-2:])

    def _forward(self, passes: Any, tensors: Any, options: Options, is_mean: bool, needed: Sequence[bool]) -> Results:
        results, mass, gradients = sweep(passes, tensors, options, needed, is_mean)
        sums = [results[0].sum(), results[1].sum() if options.z_loss else None]
        return *[total.div_(mass) if is_mean and total is not None else total for total in sums], *gradients

    def forward_shapes(self, x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> Results:
        options = Options(*others[2:-2])
        loss = x.new_empty((), dtype=torch.promote_types(options.dtype, torch.float32))
        gradients = empty_gradients(x, weight, bias, options, others[-1])
        return loss, torch.empty_like(loss) if options.z_loss else None, *gradients

    def kept(self, tensors: Sequence[Any], results: Results, options: tuple[Any, ...]) -> Results:
        return *tensors, *results[2:]

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weights: Tensor | None,
        dx: Tensor | None,
        dweight: Tensor | None,
        dbias: Tensor | None,
        places: Tensor,
        rest: Tensor | None,
        scale: float,
        cap: float,
        smoothing: float,
        z_loss: float,
        with_entropy: bool,
        ignored: int,
        dtype: torch.dtype,
        group: str,
        skips: bool,
        has_few_chunks: bool,
        is_mean: bool,
        needed: Sequence[bool],
        wanted: Sequence[bool],
    ) -> Results:
        return scaled(_kernels(), (x, weight, bias), Unscaled(dx, dweight, dbias, places, rest), grad, False)

    def backward_once(self, grad: Tensor, *others: Any) -> Results:
        return scaled(_kernels(), others[:3], Unscaled(*others[5:10]), grad, True)

    def backward_shapes(self, grad: Tensor, *others: Any) -> Results:
        return _empty_like_each(others, others[-2])

    def backward_twin(self, grad: Tensor, *others: Any) -> Results:
        if torch.is_grad_enabled() or not holds_its_values(materialised(grad)):
            return gradients_through(lambda *t: self.twin(*t, *others[3:5], *others[10:-1])[0], others[:3], grad)
        return scaled(passes, others[:3], Unscaled(*others[5:10]), materialised(grad), False)


class HeadRows(Operation):
    """Each token's loss, entropy and z-loss. Backward computes the logits again, so it is right for any gradient."""

    name, tensors, differentiable, shown, flowing, is_opaque = "head_rows", 5, 3, 3, 2, True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        return *_example(x), True, -1, None, "", True

    def check(self, *arguments: Any) -> Options:
        return settle(arguments[:5], arguments[5:])

    def twin(self, *arguments: Any) -> Results:
        options = Options(*arguments[5:])
        losses, z_losses, entropies, _ = head_torch(arguments[:5], options)
        return self._shown((losses, z_losses.detach(), entropies), arguments[3], options)

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weights: Tensor | None,
        scale: float,
        cap: float,
        smoothing: float,
        z_loss: float,
        with_entropy: bool,
        ignored: int,
        dtype: torch.dtype,
        group: str,
        skips: bool,
        has_few_chunks: bool,
    ) -> Results:
        options = Options(scale, cap, smoothing, z_loss, with_entropy, ignored, dtype, group, skips, has_few_chunks)
        results = sweep(_kernels(), (x, weight, bias, target, class_weights), options, _NOTHING)[0]
        return self._shown(results, target, options)

    def forward_twin(self, *arguments: Any) -> Results:
        options = Options(*arguments[5:])
        return self._shown(sweep(passes, arguments[:5], options, _NOTHING)[0], arguments[3], options)

    def forward_shapes(self, x: Tensor, weight: Tensor, bias: Any, target: Tensor, _: Any, *others: Any) -> Results:
        options = Options(*others)
        results = x.new_empty((3, target.numel()), dtype=torch.promote_types(options.dtype, torch.float32))
        return self._shown(results, target, options)

    def _shown(self, results: Any, target: Tensor, options: Options) -> Results:
        """Copies, since a view could not be changed in place."""
        exist = {0: True, 2: options.with_entropy, 1: options.z_loss != 0}
        return tuple([results[i].view(target.shape).clone() if exists else None for i, exists in exist.items()])

    def kept(self, tensors: Sequence[Any], results: Results, options: tuple[Any, ...]) -> Results:
        return tensors

    def backward(
        self,
        dlosses: Tensor | None,
        dentropies: Tensor | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weights: Tensor | None,
        scale: float,
        cap: float,
        smoothing: float,
        z_loss: float,
        with_entropy: bool,
        ignored: int,
        dtype: torch.dtype,
        group: str,
        skips: bool,
        has_few_chunks: bool,
        wanted: Sequence[bool],
    ) -> Results:
        options = Options(scale, cap, smoothing, z_loss, with_entropy, ignored, dtype, group, skips, has_few_chunks)
        tensors = (x, weight, bias, target, class_weights)
        return self._backward_on(_kernels(), (dlosses, dentropies), tensors, options, wanted)

    def backward_shapes(self, *arguments: Any) -> Results:
        return _empty_like_each(arguments[2:], arguments[-1])

    def backward_twin(self, *arguments: Any) -> Results:
        grads, tensors = tuple([None if grad is None else materialised(grad) for grad in arguments[:2]]), arguments[2:7]
        if torch.is_grad_enabled() or not all(grad is None or holds_its_values(grad) for grad in grads):
            return gradients_through(lambda *t: self.twin(*t, *arguments[5:-1]), tensors[:3], grads)
        return self._backward_on(passes, grads, tensors, Options(*arguments[7:-1]), arguments[-1])

    def _backward_on(self, passes: Any, grads: Any, tensors: Any, options: Options, wanted: Sequence[bool]) -> Results:
        options = options._replace(with_entropy=grads[1] is not None)
        return scaled(passes, tensors[:3], sweep(passes, tensors, options, wanted, grads=grads)[2], None, True)


HEAD_LOSS, HEAD_ROWS = HeadLoss(), HeadRows()
