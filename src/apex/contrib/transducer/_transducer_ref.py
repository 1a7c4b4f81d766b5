"""The joint and the loss in PyTorch operators, for tests to compare with. Both run backward on the leaves given."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.transducer.cells import Lengths, find_cells
from apex._ops.transducer.loss_twin import loss_forward_torch


def transducer_loss_reference(
    x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, blank_idx: int, loss_grad: Tensor
) -> tuple[Tensor, Tensor, Any, Tensor]:
    """α and β with 0 in the padding, `x.grad` and the losses."""
    lengths = Lengths(f_len, y_len, None)
    losses, _, alphas, betas = loss_forward_torch(x, label, lengths, x.shape[1], blank_idx)
    losses.backward(loss_grad)
    valid = find_cells(lengths, 1, x.shape[1], x.shape[2], 0).valid
    return torch.where(valid, alphas.detach(), 0), betas.detach(), x.grad, losses.detach()


def transducer_joint_reference(
    f: Tensor,
    g: Tensor,
    h_grad: Tensor,
    f_len: Tensor,
    g_len: Tensor,
    pack_output: bool,
    relu: bool,
    dropout: bool,
    dropout_prob: float = 0,
    mask: Tensor | None = None,
) -> tuple[Tensor, Any, Any]:
    """h, packed or with −1 in the padding, `f.grad` and `g.grad`. `h_grad` and `mask` are padded, and count in full."""
    h = f[:, :, None] + g[:, None]
    if relu:
        h = h.relu()
    if dropout:
        if mask is None:
            raise NotImplementedError("dropout needs the mask that TransducerJoint drew. Get it with probe_mask=True.")
        h = h * mask * (1 / (1 - dropout_prob) if dropout_prob < 1 else 0.0)
    h.backward(h_grad)
    valid = find_cells(Lengths(f_len, g_len, None), 0, f.shape[1], g.shape[1], 0).valid
    return h.detach()[valid] if pack_output else torch.where(valid[..., None], h.detach(), -1), f.grad, g.grad
