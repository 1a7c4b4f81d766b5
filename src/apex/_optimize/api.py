"""`apex.optimize`, `apex.explain` and `apex.float32_state_dict`."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeVar, overload

import torch
from torch import nn
from torch.optim import Optimizer

from apex._optimize.explanation import Explanation, explanation_of, keep_notes
from apex._optimize.float8_rule import can_have_products
from apex._optimize.fusing import casts_its_inputs, plan_fusing
from apex._optimize.training.optimizers import MOMENTS, Wishes, innermost, masters_of, plan_optimizer
from apex._optimize.training.precision import cast, weights_to_cast
from apex._runtime.torch_private.modules import unwrapped
from apex.optimizers._clipping import check_limit

Precision = Literal["bf16", "fp8"] | None
Model = TypeVar("Model", bound=nn.Module)
Optimizers = TypeVar("Optimizers", bound=Optimizer | Sequence[Optimizer])


@overload
def optimize(
    model: Model, optimizer: None = None, *, precision: Precision = None, skip: Iterable[str] = ()
) -> Model: ...


@overload
def optimize(
    model: Model,
    optimizer: Optimizers,
    *,
    precision: Precision = None,
    moments: Literal["fp32", "bf16", "8bit"] = "fp32",
    clip_grad_norm: float | None = None,
    skip: Iterable[str] = (),
) -> tuple[Model, Optimizers]: ...


def optimize(
    model: Any,
    optimizer: Any = None,
    *,
    precision: str | None = None,
    moments: str = "fp32",
    clip_grad_norm: float | None = None,
    skip: Iterable[str] = (),
) -> Any:
    """Make a model and its optimizer, or its list of optimizers, train faster and in less memory. In place.

    Norms, MLPs, rotary embeddings and the head with its loss run through `apex.nn` wherever that is shown to be the
    same computation. `skip` names kinds or paths of modules to leave alone, and `explain` tells what was done.
    `precision="bf16"` makes the weights bfloat16 and keeps their float32 values in the optimizer. `"fp8"` also
    gives 8 bits to the products that gain by it. `moments="bf16"` halves Adam's state, and `"8bit"` nearly halves it
    again. `clip_grad_norm` clips within the step.

    >>> model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
    >>> model, optimizer = optimize(model, torch.optim.AdamW(model.parameters()), precision="bf16")
    >>> model(torch.randn(4, 8)).dtype
    torch.bfloat16
    >>> explain(model).fused["norm"]
    ['0']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}, but it must be a torch.nn.Module.")
    optimizers = _listed(optimizer)
    _check_options(precision, moments, clip_grad_norm, len(optimizers))
    inner = unwrapped(model)
    has_masters = precision is not None or casts_its_inputs(inner)
    wishes = Wishes(has_masters, None if moments == "fp32" else moments, clip_grad_norm)
    weights = weights_to_cast(model) if precision else []
    changes = [plan_optimizer(each, inner, wishes) for each in optimizers]
    float8 = precision == "fp8" and can_have_products(inner)
    fuse = plan_fusing(inner, skip, precision is not None, float8 if precision else None)
    if precision and not optimizers and any(p.requires_grad for p in weights):
        warnings.warn(
            f'with precision="{precision}" and no optimizer there are no float32 masters, so training will lose small '
            "updates. Pass the optimizer too.",
            stacklevel=2,
        )
    optimized = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    exact = cast(inner, weights, optimized) if weights else {}
    notes = [change(exact) for change in changes]
    fuse()
    of_precision = ["The weights are bfloat16."] if precision else []
    if precision == "fp8" and not float8:
        of_precision.append("There are no fp8 products on this device.")
    keep_notes(inner, precision=of_precision, optimizer=[f"{note}." for note in notes])
    return model if optimizer is None else (model, optimizer)


def explain(model: nn.Module) -> Explanation:
    """What was fused at the latest forward pass, and what was left alone and why. Print it, or read its `.fused`."""
    return explanation_of(unwrapped(model))


def float32_state_dict(model: nn.Module, optimizer: Optimizer | Sequence[Optimizer]) -> dict[str, Any]:
    """The model's state dict, with the exact float32 value of each weight that `precision="bf16"` has rounded."""
    masters = {p: master for each in _listed(optimizer) for p, master in masters_of(each).items()}
    for p in model.parameters():
        if p.dtype == torch.bfloat16 and p not in masters:
            masters[p] = p.detach().float()
    saved = model.state_dict(keep_vars=True)
    for name, value in saved.items():
        if isinstance(value, torch.Tensor):
            saved[name] = masters[value] if value in masters else value.detach()
    return saved


def _listed(optimizer: Any) -> list[Any]:
    given = optimizer if isinstance(optimizer, (list, tuple)) else [] if optimizer is None else [optimizer]
    return list(map(innermost, given))


def _check_options(precision: Any, moments: Any, clip_grad_norm: Any, optimizers: int) -> None:
    if precision not in (None, "bf16", "fp8"):
        raise ValueError(f'precision is {precision!r}, but it must be "bf16", "fp8" or None.')
    if moments not in ("fp32", *MOMENTS):
        raise ValueError(f'moments is {moments!r}, but it must be "fp32", "bf16" or "8bit".')
    check_limit(clip_grad_norm)
    if not optimizers and (moments != "fp32" or clip_grad_norm is not None):
        raise ValueError("moments and clip_grad_norm are options of the optimizer, but none was given.")
    if optimizers > 1 and clip_grad_norm is not None:
        raise ValueError("clip_grad_norm needs all gradients in one optimizer. Call clip_grad_norm_ before the steps.")
