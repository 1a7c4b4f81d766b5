"""Muon in float64, by way of singular values."""

import math

import torch

COEFFICIENTS = (3.4445, -4.775, 2.0315)
# On well-conditioned input in bfloat16, PyTorch's own is up to 2% from this.
ERROR = 0.02


def orthogonalised(u, coefficients=COEFFICIENTS, steps=5, eps=1e-7):
    left, values, right = torch.linalg.svd(u.cpu().double(), full_matrices=False)
    (a, b, c), values = coefficients, values / values.norm(dim=-1, keepdim=True).clamp(min=eps)
    for _ in range(steps):
        values = a * values + b * values**3 + c * values**5
    return left * values[..., None, :] @ right


def total_move(grads, lr=0.1, momentum=0.95, nesterov=True, adjust_lr_fn=None, stacked=False, transposed=False, **rest):
    """Of a weight without decay, over a step for each of `grads`."""
    buffer, total = 0, 0
    for g in (grad.cpu().double() for grad in grads):
        buffer = momentum * buffer + (1 - momentum) * g
        u = (1 - momentum) * g + momentum * buffer if nesterov else buffer
        x = orthogonalised(
            u if stacked else u.flatten(1), rest.get("ns_coefficients", COEFFICIENTS), rest.get("ns_steps", 5)
        )
        outputs, inputs = x.shape[-2:][:: -1 if transposed else 1]
        is_matched = adjust_lr_fn == "match_rms_adamw"
        ratio = 0.2 * math.sqrt(max(outputs, inputs)) if is_matched else math.sqrt(max(1, outputs / inputs))
        total = total - lr * ratio * x.view(g.shape)
    return total
