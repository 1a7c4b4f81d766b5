"""The transducer loss in PyTorch operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._ops.transducer.cells import Cells, Lengths, find_cells, pack, valid_cells
from apex._runtime.precision import compute_dtype

# Stands for log 0 in the recursion, where -inf would make the derivatives NaN.
IMPOSSIBLE = -1e30

Planes = tuple[Tensor, Tensor, Tensor]  # each cell's log Σ exp, α and β


def loss_forward_torch(
    x: Tensor, labels: Tensor, lengths: Lengths, frames: int, blank: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The losses and the `Planes`. Differentiable to any order, and traceable."""
    cells = find_cells(lengths, 1, frames, labels.shape[1] + 1, x.shape[0])
    logits = valid_cells(x, cells).to(compute_dtype(x))
    lses = logits.logsumexp(-1)
    by_blank, by_label = (move - lses for move in _pick_moves(logits, labels, cells, blank)[:2])
    # A move belongs to the cell that it leaves, which for α is the one before. β is α of the mirrored lattice.
    down = torch.cat((F.pad(by_blank, (0, 0, 1, 0))[:, :-1], _mirror(by_blank, cells)))
    across = torch.cat((F.pad(by_label, (1, 0))[:, :, :-1], _mirror(by_label, cells)))
    alphas, mirrored = _walk(down, across).unflatten(0, (2, labels.shape[0])).unbind()
    betas = _mirror(mirrored, cells)
    losses = torch.where(cells.valid[:, 0, 0], -betas[:, 0, 0], float("nan"))
    return losses.to(x.dtype), lses.contiguous(), alphas.clone(), betas


def loss_backward_torch(
    dlosses: Tensor, x: Tensor, labels: Tensor, lengths: Lengths, planes: Planes, blank: int
) -> Tensor:
    lses, alphas, betas = planes
    cells = find_cells(lengths, 1, lses.shape[1], lses.shape[2], x.shape[0])
    log_probabilities = valid_cells(x, cells) - lses[..., None]
    of_blank, of_label, targets = _pick_moves(log_probabilities, labels, cells, blank)
    waits, emits = cells.t + 1 < cells.frames, cells.u + 1 < cells.steps
    after_blank = torch.where(waits, betas.roll(-1, 1), torch.where(emits, float("-inf"), 0.0))
    after_label = torch.where(emits, betas.roll(-1, 2), float("-inf"))
    before, weight = alphas - betas[:, :1, :1], dlosses[:, None, None]
    by_blank, by_label = (
        weight * (before + after_blank + of_blank).exp(),
        weight * (before + after_label + of_label).exp(),
    )
    dx = log_probabilities.exp_() * (by_blank + by_label)[..., None]
    dx = dx.scatter_add_(-1, targets, -torch.stack((by_blank, by_label), -1)).to(x.dtype)
    return valid_cells(dx, cells).contiguous() if cells.rows is None else pack(dx, cells, x.shape[0], 0.0)


def _pick_moves(scores: Tensor, labels: Tensor, cells: Cells, blank: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each cell's score of the blank and of the next label (NaN if that is no class), and their two columns."""
    label = torch.where(cells.valid & (cells.u + 1 < cells.steps), F.pad(labels.long(), (0, 1))[:, None], blank)
    is_class = (label >= 0) & (label < scores.shape[-1])
    targets = torch.stack((torch.full_like(label, blank), torch.where(is_class, label, blank)), -1)
    of_blank, of_label = scores.gather(-1, targets).unbind(-1)
    return of_blank, torch.where(is_class, of_label, float("nan")), targets


def _mirror(plane: Tensor, cells: Cells) -> Tensor:
    """Each utterance's valid cells turned end for end."""
    index = (cells.frames - 1 - cells.t) * plane.shape[2] + (cells.steps - 1 - cells.u)
    mirrored = plane.flatten(1).gather(1, torch.where(cells.valid, index, 0).flatten(1)).view_as(cells.valid)
    return torch.where(cells.valid, mirrored, 0.0)


def _walk(down: Tensor, across: Tensor) -> Tensor:
    """a(t, u) = logaddexp(a(t−1, u) + down(t, u), a(t, u−1) + across(t, u)) from a(−1, 0) = 0, a diagonal a step."""
    batch, frames, steps = down.shape
    u = torch.arange(steps, device=down.device)
    t = torch.arange(frames + steps - 1, device=down.device)[:, None] - u
    moves = torch.stack((down, across)).clamp(min=IMPOSSIBLE)[:, :, t.clamp(0, frames - 1), u]
    moves = torch.where((t >= 0) & (t < frames), moves, IMPOSSIBLE)
    diagonal = F.pad(down.new_zeros((batch, 1)), (0, steps - 1), value=IMPOSSIBLE)
    diagonals = []
    for move in moves.unbind(2):
        beside = F.pad(diagonal, (1, 0), value=IMPOSSIBLE)[:, :-1]
        diagonal = (torch.stack((diagonal, beside)) + move).logsumexp(0)
        diagonals.append(diagonal)
    walked = torch.stack(diagonals, 1)[:, torch.arange(frames, device=u.device)[:, None] + u, u]
    return torch.where(walked < IMPOSSIBLE / 2, float("-inf"), walked).contiguous()
