"""A linear head and its softmax in one, without the logits."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._ops.head.operations import HEAD_LOSS, HEAD_ROWS
from apex._runtime.precision import autocast_dtype
from apex._runtime.torch_private.modules import backward_hooks, forward_hooks, forward_pre_hooks, runs_as


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
    z_loss: float = 0.0,
    return_z_loss: bool = False,
    process_group: Any = None,
    skip_ignored: bool = True,
) -> Any:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target, ...)`, a chunk of logits at a time.

    `input` is (..., features) and `target` is (...). The loss is float32, or float64 for such input.

    - `logit_scale`: multiplies the logits.
    - `soft_cap`: then makes them `soft_cap * tanh(logits / soft_cap)`.
    - `z_loss`: adds `z_loss * logsumexp(logits) ** 2` to each token's loss.
    - `return_z_loss`: returns (loss, the z-loss within it). The second has no gradient.
    - `process_group`: its ranks hold consecutive rows of the head, and the same `input`, `target` and `weight`.
    - `skip_ignored`: False computes ignored rows too on a GPU, so that the host need not wait for their number.
    """
    _check_reduction(reduction)
    tensors = (input, linear_weight, linear_bias, target, weight)
    formula = (logit_scale, soft_cap, label_smoothing, z_loss, False)
    options = (*formula, *_common(input, ignore_index, process_group, skip_ignored))
    if reduction == "none":
        loss, _, z_part = HEAD_ROWS.outputs((*tensors, *options))[:3]
    else:
        needed = tuple([torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors[:3]])
        loss, z_part = HEAD_LOSS.outputs((*tensors, *options, reduction == "mean", needed))[:2]
    if return_z_loss:
        return loss, torch.zeros_like(loss) if z_part is None else z_part
    return loss


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = -100,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
    return_entropy: bool = False,
    process_group: Any = None,
    skip_ignored: bool = True,
) -> Any:
    """Each token's log-probability of its `target`, and with `return_entropy` the entropy too. Both have gradients.

    `temperature` divides the logits, after the cap. Ignored tokens give 0. See `linear_cross_entropy` for the rest.
    """
    if not temperature > 0:
        raise ValueError(f"temperature is {temperature}, but must be positive.")
    formula = (logit_scale / temperature, soft_cap and soft_cap / temperature, 0.0, 0.0, bool(return_entropy))
    options = (*formula, *_common(input, ignore_index, process_group, skip_ignored))
    losses, entropies = HEAD_ROWS.outputs((input, linear_weight, linear_bias, target, None, *options))[:2]
    return (-losses, entropies) if return_entropy else -losses


class LinearCrossEntropyLoss(torch.nn.Module):
    """A head, `self.linear`, with its loss. `options` are those of `linear_cross_entropy`."""

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        weight: Tensor | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if unknown := sorted(options.keys() - (set(linear_cross_entropy.__kwdefaults__ or ()) - {"linear_bias"})):
            raise TypeError(f"LinearCrossEntropyLoss has no option {unknown[0]!r}.")
        _check_reduction(options.get("reduction", "mean"))
        self.linear, self.options = torch.nn.Linear(in_features, num_classes, bias, device, dtype), options
        self.register_buffer("weight", weight)

    def forward(self, input: Tensor, target: Tensor) -> Any:
        head = self.linear
        if not runs_as(head, torch.nn.Linear) or forward_pre_hooks(head) or forward_hooks(head) or backward_hooks(head):
            raise RuntimeError(
                "`linear` has hooks or is no longer an nn.Linear, and reading its weight would skip what they do. "
                "Use F.cross_entropy on its output, and shard or wrap this module as a whole."
            )
        return linear_cross_entropy(
            input, head.weight, target, linear_bias=head.bias, weight=self.weight, **self.options
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


def _check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'.")


def _common(input: Tensor, ignore_index: int | None, group: Any, skips: bool) -> tuple[Any, ...]:
    if group is not None and dist.get_world_size(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in process_group. Give each rank its own group.")
    name = "" if group is None else group.group_name
    return -100 if ignore_index is None else ignore_index, autocast_dtype(input), name, skips
