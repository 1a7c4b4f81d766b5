"""The transducer loss: checks, the choice of path and autograd."""

import operator
from typing import Any

import torch
from torch import Tensor

from apex._ops.transducer.cells import Lengths, can_read_values, check_integers, check_offsets, check_range
from apex._ops.transducer.loss_twin import loss_backward_torch, loss_forward_torch
from apex._runtime.autograd import gradients_through, use_backward_kernel
from apex._runtime.gate import PLAIN_TYPES, use_kernel
from apex._runtime.precision import compute_dtype
from apex._runtime.torch_private import is_exporting, is_plain_eager

# The lattice kernel passes a diagonal through shared memory, so longer transcripts take the twin.
MOST_STEPS = 8192


def transducer_loss(
    x: Tensor, labels: Tensor, f_len: Tensor, y_len: Tensor, blank: int, ends: Tensor | None, frames: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each utterance's differentiable loss, and α and β. Packed `x` comes with `ends` and the most `frames`."""
    blank = operator.index(blank)
    labels, lengths, frames = _check(x, labels, f_len, y_len, blank, ends, frames)
    if is_plain_eager() and type(x) in PLAIN_TYPES:
        losses, _, alphas, betas = _Loss.apply(x, labels, *lengths, frames, blank)
    elif torch.compiler.is_compiling() and not is_exporting():
        losses, _, alphas, betas = _forward_operator(x, labels, *lengths, frames, blank)
    else:
        losses, _, alphas, betas = loss_forward_torch(x, labels, lengths, frames, blank)
    return losses, alphas, betas


def _forward(
    x: Tensor, labels: Tensor, f_len: Tensor, y_len: Tensor, ends: Tensor | None, frames: int, blank: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    lengths = Lengths(f_len, y_len, ends)
    if x.numel() and labels.shape[0] > 0 and labels.shape[1] < MOST_STEPS and use_kernel(x, labels, *lengths):
        from apex._kernels.transducer.loss import forward

        return forward(x.flatten(0, -2), labels, frames, blank, *lengths)
    return loss_forward_torch(x, labels, lengths, frames, blank)


def _backward(
    dlosses: Tensor,
    blank: int,
    x: Tensor,
    labels: Tensor,
    f_len: Tensor,
    y_len: Tensor,
    ends: Tensor | None,
    lses: Tensor,
    alphas: Tensor,
    betas: Tensor,
) -> Tensor:
    lengths, planes = Lengths(f_len, y_len, ends), (lses, alphas, betas)
    if x.numel() and lses.numel() and use_backward_kernel(dlosses, x):
        from apex._kernels.transducer.loss import backward

        return backward(dlosses, x, labels, blank, *lengths, *planes)
    return loss_backward_torch(dlosses, x, labels, lengths, planes, blank)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.frames, ctx.blank = inputs
    ctx.save_for_backward(*tensors, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor | None, *unused: None) -> Any:
        if dlosses is None:
            return (None,) * 7
        saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return _backward(dlosses, ctx.blank, *saved), *(None,) * 6
        others = (saved[1], Lengths(*saved[2:5]), ctx.frames, ctx.blank)
        return *gradients_through(lambda x: loss_forward_torch(x, *others)[0], saved[:1], dlosses), *(None,) * 6


# torch.compile would unroll the twin's loop, again for every length. So there the loss is a pair of opaque operators.
_forward_operator = torch.library.custom_op("apex::transducer_loss", _forward, mutates_args=())
_backward_operator = torch.library.custom_op("apex::transducer_loss_backward", _backward, mutates_args=())


@_forward_operator.register_fake
def _forward_shapes(x: Tensor, labels: Tensor, *others: Any) -> tuple[Tensor, ...]:
    shape = (labels.shape[0], others[3], labels.shape[1] + 1)
    return x.new_empty(shape[0]), *(x.new_empty(shape, dtype=compute_dtype(x)) for _ in range(3))


_backward_operator.register_fake(lambda dlosses, blank, x, *others: x.new_empty(x.shape))
_forward_operator.register_autograd(
    lambda ctx, dlosses, *unused: (_backward_operator(dlosses, ctx.blank, *ctx.saved_tensors), *(None,) * 6),
    setup_context=_save,
)


def _check(
    x: Tensor, labels: Tensor, f_len: Tensor, y_len: Tensor, blank: int, ends: Tensor | None, frames: int | None
) -> tuple[Tensor, Lengths, int]:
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
    labels = check_integers("label", labels, (batch, tokens), x)
    lengths = Lengths(
        check_integers("f_len", f_len, (batch,), x),
        check_integers("y_len", y_len, (batch,), x),
        None if ends is None else check_integers("batch_offset", ends, (batch,), x),
    )
    if can_read_values(f_len):
        check_range("f_len", f_len, 1, frames)
        check_range("y_len", y_len, 0, tokens)
        check_range("label", labels[torch.arange(tokens, device="cpu") < y_len[:, None]], 0, x.shape[-1] - 1)
        check_offsets(lengths, 1, x.shape[0])
    return labels, lengths, frames
