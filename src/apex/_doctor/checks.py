"""Self-checks of what is not in the catalogue. Each runs a family on a device, on small float32 input."""

import torch
from torch import Tensor

from apex._ops.weight_gradient import accumulate_weight_gradient
from apex.amp.scaler import LossScaler
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam, FusedMuon, FusedSGD

Pairs = list[tuple[Tensor, Tensor]]  # ours, and plain PyTorch's


def _parameters(device: torch.device) -> list[Tensor]:
    params: list[Tensor] = [torch.randn(size, device=device, requires_grad=True) for size in (2051, 8)]
    for p in params:
        p.grad = torch.randn_like(p)
    return params


def _optimizers(device: torch.device) -> Pairs:
    params = _parameters(device)
    grads = [p.grad for p in params if p.grad is not None]
    # The first step of each, in closed form.
    wanted = [p.detach() - 0.1 * g / (g.abs() + 1e-8) - 0.5 * g for p, g in zip(params, grads)]
    FusedAdam(params, lr=0.1).step()
    FusedSGD(params, lr=0.5, momentum=0.9).step()
    return list(zip(params, wanted))


def _muon_and_codes(device: torch.device) -> Pairs:
    """Values that survive rounding: a singular value of 1, and moments that are powers of two."""
    matrix, (vector, _) = torch.zeros(16, 24, device=device), _parameters(device)
    matrix.grad, vector.grad = torch.zeros_like(matrix), torch.ones_like(vector)
    matrix.grad[1, 2] = 4
    wanted = [matrix.grad / -4, vector.detach() - 1]
    FusedMuon([matrix], 1.0, momentum=0.0, ns_coefficients=(1.875, -1.25, 0.375)).step()
    optimizer = FusedAdam([vector], 0.5, betas=(0.5, 0.0), exp_avg_dtype=torch.uint8, exp_avg_sq_dtype=torch.uint8)
    optimizer.step()
    optimizer.step()
    return list(zip((matrix, vector), wanted))


def _scaling(device: torch.device) -> Pairs:
    params = _parameters(device)
    grads = [p.grad for p in params if p.grad is not None]
    before = torch.cat(grads)
    norm = clip_grad_norm_(params, 1.0)
    pairs = [(norm, before.norm()), (torch.cat(grads), before / before.norm())]
    scaler, unscaled = LossScaler("dynamic", init_scale=8.0), torch.empty_like(before)
    scaler.unscale([before], [unscaled], None)
    pairs.append((unscaled, before / 8))
    scaler.unscale([before / 0], [torch.empty_like(before)], None)
    scaler.update_scale()
    return [*pairs, (torch.tensor(scaler.loss_scale()), torch.tensor(4.0))]


def _weight_gradient(device: torch.device) -> Pairs:
    x, dy, main_grad = (torch.randn(16, 16, device=device) for _ in range(3))
    wanted = main_grad + dy.T @ x
    accumulate_weight_gradient(x, dy, main_grad)
    return [(main_grad, wanted)]


CHECKS = {
    "optimizers": _optimizers,
    "Muon and 8-bit moments": _muon_and_codes,
    "loss scaling and clipping": _scaling,
    "weight gradient": _weight_gradient,
}
PYTORCH_ONLY = {"weight gradient"}  # families without a kernel of their own
