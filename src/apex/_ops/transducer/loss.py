"""The transducer loss as an operation."""

import operator
from typing import Any

import torch
from torch import Tensor

from apex._ops.transducer.cells import (
    Lengths,
    can_read_values,
    check_integers,
    check_offsets,
    check_range,
    dense_lengths,
)
from apex._ops.transducer.loss_twin import loss_backward_torch, loss_forward_torch
from apex._runtime.autograd import gradients_through
from apex._runtime.operation import Operation, Results
from apex._runtime.precision import compute_dtype

# The lattice kernel passes a diagonal through shared memory, so longer transcripts take the twin.
MOST_STEPS = 8192


class TransducerLoss(Operation):
    """From (x, labels, f_len, y_len, ends, frames, blank): the losses, α and β, then each cell's log Σ exp."""

    name, tensors, shown = "transducer_loss", 5, 3
    is_opaque = True  # the twin has a step for each diagonal of the lattice

    def example(self, x: Tensor) -> tuple[Any, ...]:
        """Each row of `x` makes an utterance of 3 frames and 1 label."""
        cells = torch.stack((x, x.flip(0), x.flip(1), -x, x / 2, x.flip(0, 1)), 1).unflatten(1, (3, 2))
        numbers = torch.arange(x.shape[0], device=x.device)
        return cells, numbers[:, None] % 7 + 1, 3 - numbers % 2, (numbers != 2).long(), None, None, 0

    def check(
        self, x: Tensor, labels: Tensor, f_len: Tensor, y_len: Tensor, ends: Any, frames: int | None, blank: int
    ) -> tuple[int, int]:
        if x.dim() != (4 if ends is None else 2) or not x.is_floating_point():
            wanted = "(B, T, U, V)" if ends is None else "(rows, V), since packed_input is set"
            raise RuntimeError(f"x is {x.dtype} of shape {tuple(x.shape)}, but must be floating-point and {wanted}.")
        if not 0 <= blank < x.shape[-1]:
            raise RuntimeError(f"blank_idx is {blank}, but x has {x.shape[-1]} classes.")
        if labels.dim() != 2:
            raise RuntimeError(f"label has shape {tuple(labels.shape)}, but must be (B, U - 1).")
        batch, tokens = (x.shape[0], x.shape[2] - 1) if ends is None else labels.shape
        frames = x.shape[1] if frames is None else frames
        if frames < 1:
            raise RuntimeError(f"{'T' if ends is None else 'max_f_len'} is {frames}, but an utterance needs a frame.")
        check_integers("label", labels, (batch, tokens), x)
        check_integers("f_len", f_len, (batch,), x)
        check_integers("y_len", y_len, (batch,), x)
        if ends is not None:
            check_integers("batch_offset", ends, (batch,), x)
        return frames, blank

    def suits_kernels(self, *arguments: Any) -> bool:
        x, labels = arguments[:2]
        return x.numel() > 0 and labels.shape[0] > 0 and labels.shape[1] < MOST_STEPS

    def twin(self, *arguments: Any) -> Results:
        return self.forward_twin(*arguments)[:3]

    def forward(
        self, x: Tensor, labels: Tensor, f_len: Tensor, y_len: Tensor, ends: Tensor | None, frames: int, blank: int
    ) -> Results:
        import apex._kernels.transducer.loss as kernels

        lengths = dense_lengths(f_len, y_len, ends)
        losses, lses, alphas, betas = kernels.forward(x.flatten(0, -2), labels.contiguous(), frames, blank, *lengths)
        return losses, alphas, betas, lses

    def forward_shapes(self, x: Tensor, labels: Tensor, *others: Any) -> Results:
        shape = (labels.shape[0], others[3], labels.shape[1] + 1)
        return x.new_empty(shape[0]), *[x.new_empty(shape, dtype=compute_dtype(x)) for _ in range(3)]

    def forward_twin(self, *arguments: Any) -> Results:
        x, labels, f_len, y_len, ends, frames, blank = arguments
        losses, lses, alphas, betas = loss_forward_torch(x, labels, Lengths(f_len, y_len, ends), frames, blank)
        return losses, alphas, betas, lses

    def backward(
        self,
        dlosses: Tensor,
        x: Tensor,
        labels: Tensor,
        f_len: Tensor,
        y_len: Tensor,
        ends: Tensor | None,
        alphas: Tensor,
        betas: Tensor,
        lses: Tensor,
        frames: int,
        blank: int,
    ) -> Results:
        import apex._kernels.transducer.loss as kernels

        lengths = dense_lengths(f_len, y_len, ends)
        return (kernels.backward(dlosses, x, labels.contiguous(), blank, *lengths, lses, alphas, betas),)

    def backward_shapes(self, dlosses: Tensor, x: Tensor, *_: Any) -> Results:
        return (x.new_empty(x.shape),)

    def backward_twin(self, dlosses: Tensor, x: Tensor, labels: Tensor, *others: Any) -> Results:
        lengths, (alphas, betas, lses, frames, blank) = Lengths(*others[:3]), others[3:]
        if torch.is_grad_enabled():
            return gradients_through(lambda x: loss_forward_torch(x, labels, lengths, frames, blank)[0], (x,), dlosses)
        return (loss_backward_torch(dlosses, x, labels, lengths, (lses, alphas, betas), blank),)


TRANSDUCER_LOSS = TransducerLoss()


def transducer_loss(
    x: Tensor, labels: Tensor, f_len: Tensor, y_len: Tensor, blank: int, ends: Tensor | None, frames: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each utterance's differentiable loss, and α and β. Packed `x` comes with `ends` and the most `frames`."""
    arguments = (x, labels, f_len, y_len, ends, frames, operator.index(blank))
    route = TRANSDUCER_LOSS.route(arguments)
    if can_read_values(f_len):
        tokens = labels.shape[1]
        check_range("f_len", f_len, 1, route.options[0])
        check_range("y_len", y_len, 0, tokens)
        check_range("label", labels[torch.arange(tokens, device="cpu") < y_len[:, None]], 0, x.shape[-1] - 1)
        check_offsets(Lengths(f_len, y_len, ends), 1, x.shape[0])
    losses, alphas, betas, *_ = TRANSDUCER_LOSS.outputs(arguments, route)
    return losses, alphas, betas
