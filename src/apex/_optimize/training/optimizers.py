"""Gives an optimizer, in place, our fused step where it has one, masters, narrower moments and clipping."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from apex._mixed_precision.checkpoints import MASTERS
from apex._mixed_precision.claims import belongs_to_fp16_optimizer, refuse_sharded
from apex._mixed_precision.wrapping import OptimizerWrapper
from apex._optimize.training.mastered import Mastered, mastered
from apex._runtime.precision import HALF_DTYPES
from apex._runtime.torch_private.classes import change_class, has_foreign_step
from apex.optimizers import FusedAdam, FusedLAMB, FusedMixedPrecisionLamb
from apex.optimizers._base import FusedOptimizer
from apex.optimizers._muon.matrices import RATES
from apex.optimizers._muon.steps import MuonSteps
from apex.optimizers._of_torch import FUSED, Adam
from apex.optimizers._options import check_options
from apex.optimizers._storage.coded import decoded
from apex.optimizers._storage.remainders import WITH_REMAINDERS

MOMENTS = {"bf16": torch.bfloat16, "8bit": torch.uint8}
Exact = dict[Tensor, Tensor]  # for parameters that have just become bfloat16, the values that they had
Change = Callable[[Exact], str]  # returns a line for `explain`


class Wishes(NamedTuple):
    masters: bool
    moments: str | None  # a key of MOMENTS
    clip_limit: float | None


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a trainer's wrappers, which decide when it steps. Ours stay, to be judged themselves."""
    inner = getattr(optimizer, "__dict__", {}).get("optimizer") or getattr(optimizer, "__dict__", {}).get("_optimizer")
    is_wrapped = isinstance(inner, torch.optim.Optimizer) and inner.param_groups is optimizer.param_groups
    return innermost(inner) if is_wrapped and not isinstance(optimizer, OptimizerWrapper) else optimizer


def plan_optimizer(optimizer: Any, model: nn.Module, wishes: Wishes) -> Change:
    """Raises now, or returns what changes the optimizer once the weights have been cast."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer is of type {name}, but it must be a torch.optim.Optimizer.")
    if any(wishes):
        refuse_sharded(optimizer, "apex.optimize", "Give it these options itself, and pass only the model.")
        if hasattr(optimizer, "_amp_stash") or belongs_to_fp16_optimizer(optimizer):
            raise ValueError(
                f"this {name} is under amp or an FP16_Optimizer. Use either that or apex.optimize's options."
            )
    if isinstance(optimizer, FusedOptimizer):
        return _plan_fused(optimizer, type(optimizer), wishes)
    if not (why := _why_not_fused(optimizer, model)):
        return _plan_fused(optimizer, FUSED[type(optimizer)], wishes)
    if wishes.moments:
        raise ValueError(
            f'moments="{wishes.moments}" needs our fused step, which this {name} cannot have, since {why}.'
        )
    if any(wishes) and has_foreign_step(optimizer):
        raise ValueError(f"the step of this {name} has been wrapped. Call apex.optimize before whatever did that.")
    return lambda exact: f"{name} runs its own step, since {why}" + _give_masters(optimizer, wishes, exact)


def _why_not_fused(optimizer: Any, model: nn.Module) -> str:
    params = {p for group in optimizer.param_groups for p in group["params"]}
    if type(optimizer) not in FUSED:
        return "it is none of Adam, AdamW, SGD and Muon"
    if has_foreign_step(optimizer):
        return "its step has been wrapped"
    if any(group.get("adjust_lr_fn") not in RATES for group in optimizer.param_groups):
        return "its adjust_lr_fn is unknown here"
    for option in ("amsgrad", "differentiable"):
        if any(group.get(option) for group in optimizer.param_groups):
            return f"it has {option}=True"
    if any(p.is_complex() or p.layout is not torch.strided for p in params):
        return "a parameter is complex or sparse"
    tables = [module for module in model.modules() if isinstance(module, (nn.Embedding, nn.EmbeddingBag))]
    return "an embedding has sparse gradients" if any(t.sparse and t.weight in params for t in tables) else ""


def _plan_fused(optimizer: Any, kind: type[FusedOptimizer], wishes: Wishes) -> Change:
    trial: Any = object.__new__(kind)
    vars(trial).update(vars(optimizer))
    options: dict[str, Any] = {} if wishes.clip_limit is None else {"clip_limit": wishes.clip_limit}
    if wishes.masters and torch.bfloat16 not in trial._storage.weights.dtypes:
        is_own_way = isinstance(trial, FusedMixedPrecisionLamb)
        options |= {"reduced_precision_dtype": torch.bfloat16} if is_own_way else {"store_param_remainders": True}
    if wishes.moments:
        if isinstance(trial, FusedMixedPrecisionLamb) or not isinstance(trial, (Adam, FusedAdam, FusedLAMB, MuonSteps)):
            raise ValueError(f'moments="{wishes.moments}" is for Adam(W), FusedLAMB and Muon, not for {kind.__name__}.')
        options |= dict.fromkeys(("exp_avg_dtype", "exp_avg_sq_dtype"), MOMENTS[wishes.moments])
    vars(trial).update(options)
    storage = trial._storage
    if isinstance(trial, FusedAdam) and trial._is_2019:
        trial._check_suits_2019()
    for group in optimizer.param_groups:
        check_options(group, trial._may_maximize)

    def change(exact: Exact) -> str:
        is_new = type(optimizer) is not kind
        if is_new:
            change_class(optimizer, kind)
        vars(optimizer).update(options)
        for group in (optimizer.defaults, *optimizer.param_groups) if storage.dithered else ():
            group.setdefault("rounding_seed", 0)
        for group in optimizer.param_groups:
            for p in group["params"]:
                if p in optimizer.state and (is_new or options):
                    _convert_state(optimizer, group, p, counts_on_host=is_new)
                if is_new and storage.weights.key and p.dtype == torch.bfloat16:
                    _take_loaded_remainder(optimizer.state.get(p, {}), p, exact)
                if p in exact and storage.weights.key:
                    optimizer._early_masters[p] = storage.weights.split(p, exact.pop(p))
        optimizer._caches.tables.clear()
        return f"{kind.__name__} takes our fused step" + _describe(optimizer, torch.bfloat16 in storage.weights.dtypes)

    return change


def _convert_state(optimizer: Any, group: dict[str, Any], p: Tensor, counts_on_host: bool) -> None:
    state = optimizer.state[p]
    if counts_on_host and "step" in state:
        state["step"] = int(state["step"])
    values = decoded(state)
    moments = {name: values.pop(name) for name in optimizer._names_in(group) if name in values}
    moments = optimizer._storage.loaded_moments(p, {name: each for name, each in moments.items() if each is not None})
    state.clear()
    state.update(values | moments)


def _take_loaded_remainder(state: dict[str, Any], p: Tensor, exact: Exact) -> None:
    """PyTorch's class may have loaded one of ours, as floats. It counts if the weight was loaded without it."""
    if (loaded := state.pop(WITH_REMAINDERS.key, None)) is not None and (p not in exact or exact[p].equal(p.float())):
        exact[p] = WITH_REMAINDERS.to_master(p, loaded.float().clamp(max=2**15 - 1).short())  # type: ignore[assignment]


def _give_masters(optimizer: Any, wishes: Wishes, exact: Exact) -> str:
    if not isinstance(optimizer, Mastered):
        if not any(wishes):
            return ""
        kind: type = type(optimizer)
        change_class(optimizer, mastered(kind))
        vars(optimizer).pop("_step_supports_amp_scaling", None)
    optimizer.keeps_masters |= wishes.masters
    optimizer.clip_limit = wishes.clip_limit or optimizer.clip_limit
    for group in optimizer.param_groups if optimizer.keeps_masters else ():  # its own class may have loaded ours
        for p, loaded in zip(group["params"], group.pop(MASTERS, ())):
            if loaded is not None and (p not in exact or exact[p].equal(p.float())):
                exact[p] = loaded.to(p.device, copy=True)
    for p in optimizer.track(exact).keys() & optimizer.state.keys():
        state = optimizer.state[p]
        state.update(
            {name: value.float() for name, value in state.items() if getattr(value, "dtype", 0) in HALF_DTYPES}
        )
    return _describe(optimizer, optimizer.keeps_masters)


def _describe(optimizer: Any, keeps_small_updates: bool) -> str:
    formats = optimizer._storage.moments if isinstance(optimizer, FusedOptimizer) else {}
    names = [name for group in optimizer.param_groups for name in optimizer._names_in(group)] if formats else []
    dtypes = {formats[name].dtype for name in names if name in formats}
    ways = {
        "stochastic rounding"
        if getattr(optimizer, "stochastic_rounding", False)
        else "float32 masters": keeps_small_updates,
        "bfloat16 moments": torch.bfloat16 in dtypes,
        "8-bit moments": torch.uint8 in dtypes,
        f"gradients clipped to a norm of {optimizer.clip_limit}": optimizer.clip_limit is not None,
    }
    return "".join(f"; {way}" for way, is_used in ways.items() if is_used)


def masters_of(optimizer: Any) -> dict[Tensor, Tensor]:
    """Copies, by parameter."""
    if isinstance(optimizer, Mastered):
        return {p: master.detach().clone() for p, master in optimizer.masters().items()}
    if not isinstance(optimizer, FusedOptimizer) or (key := optimizer._storage.weights.key) is None:
        return {}
    optimizer._own_masters().follow_model()
    extras = {p: state[key] for p, state in optimizer.state.items() if key in state} | optimizer._early_masters
    found = {p: optimizer._storage.weights.to_master(p, extra) for p, extra in extras.items()}
    return {p: master.clone() if master is extras[p] else master for p, master in found.items() if master is not None}
