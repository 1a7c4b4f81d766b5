"""Updates of a dynamic loss scale that stay on the device."""

import torch
from torch import Tensor

from apex._runtime.gate import use_kernel


def update_loss_scale(state: Tensor, flag: Tensor, mark: Tensor, rule: tuple[float, float, float, int, bool]) -> None:
    """Updates `state`, a float32 (scale, clean steps), by `flag`. If that is set, so is `mark`, a 0-dim float32.

    `rule` is (factor, lowest, highest, window, restart). An overflow divides the scale by `factor`, and every `window`
    clean steps multiply it. With `restart`, growth also sets the count back to 0.
    """
    if use_kernel(state, flag):
        import apex._kernels.multi_tensor.loss_scale as kernels

        kernels.update(state, flag, mark, rule)
        return
    factor, lowest, highest, window, restart = rule
    bad, scale = flag.reshape(()) != 0, state[0]
    clean = torch.where(bad, 0, state[1] + 1)
    grows = ~bad & (clean >= window if restart else clean % window == 0)
    kept = torch.where(grows, (scale * factor).clamp(max=highest), scale)
    scale = torch.where(bad, (scale / factor).clamp(min=lowest), kept)
    state.copy_(torch.stack([scale, torch.where(grows & restart, 0, clean)]))
    mark.masked_fill_(bad, 1)


@torch.no_grad()
def update_with_hysteresis(
    scale: Tensor,
    clean_steps: Tensor,
    patience: Tensor,
    found_inf: Tensor,
    growth: float,
    backoff: float,
    interval: int,
    hysteresis: int,
) -> None:
    """Megatron's rule, in place: the scale backs off only once `hysteresis` overflows have come in a row."""
    bad = found_inf.reshape(()) > 0
    left = torch.where(bad, patience.reshape(()) - 1, hysteresis)
    clean = torch.where(bad, 0, clean_steps.reshape(()) + 1)
    grows = ~bad & (clean == interval)
    grown = scale * growth
    scale.copy_(torch.where(bad & (left <= 0), scale * backoff, torch.where(grows & grown.isfinite(), grown, scale)))
    clean_steps.copy_(torch.where(grows, 0, clean))
    patience.copy_(left)
