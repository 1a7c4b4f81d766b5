"""Adam on master weights, with the model's copies and a running average kept up to date."""

import enum
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision import gradients
from apex._mixed_precision.step import evaluated
from apex._ops import scaling
from apex._ops.multi_tensor import Plan, Scalar
from apex._ops.updates.adam import adam
from apex._ops.updates.moments import Moments
from apex._runtime.gate import never_compiled
from apex.optimizers._base import Closure, FusedOptimizer
from apex.optimizers._batches import Rows
from apex.optimizers._options import Group, check_options
from apex.optimizers._step import Step

__all__ = ["AdamMathType", "FusedAdamSWA"]

_OF_COPIES, _OF_AVERAGES = ("shape", "device"), ("shape", "device", "dtype")  # what each shares with its master


class AdamMathType(enum.IntEnum):
    """`ApexAdamW` decouples the weight decay. The other two add it to the gradient."""

    ApexAdam = 0
    ApexAdamW = 1
    PyTorchAdam = 2


class FusedAdamSWA(FusedOptimizer):
    """FusedAdam on the masters `params`, by the gradients of `compute_params`, into which it rounds them. Then

        a ← a + (1 − swa_decay_rate)·(p − a)

    for each average a in `swa_params` (Izmailov et al., 2018). The first step sets a ← p. The three lists are the
    caller's to save: `state_dict` holds the moments and the two counts.
    """

    _state_names = ("exp_avg", "exp_avg_sq")
    _has_wide_moments = True

    def __init__(
        self,
        params: Iterable[Tensor],
        compute_params: Iterable[Tensor],
        swa_params: Iterable[Tensor],
        swa_decay_rate: float,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_math_mode: AdamMathType = AdamMathType.PyTorchAdam,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        for name, is_set in {"amsgrad": amsgrad, "capturable": capturable, "master_weights": master_weights}.items():
            if is_set:
                raise NotImplementedError(f"FusedAdamSWA does not support {name}=True.")
        if adam_math_mode not in list(AdamMathType):
            raise ValueError(f"adam_math_mode is {adam_math_mode!r}, but it must be a member of AdamMathType.")
        if not 0 <= swa_decay_rate <= 1:
            raise ValueError(f"swa_decay_rate is {swa_decay_rate}, but it must lie between 0 and 1.")
        masters, copies, averages = list(params), list(compute_params), list(swa_params)
        _check_parallel(masters, copies, averages)
        self.adam_math_mode, self.swa_decay_rate = AdamMathType(adam_math_mode), swa_decay_rate
        self.set_grad_none = set_grad_none
        self.compute_param_groups: list[Group] = [{"params": copies}]
        self.swa_param_groups: list[Group] = [{"params": averages, "n_averaged": 0}]
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(masters, defaults | {"weight_decay": weight_decay})

    @classmethod
    def from_optim(
        cls,
        adam_optimizer: torch.optim.Adam,
        fp32_params: Iterable[Tensor],
        bf16_params: Iterable[Tensor],
        swa_params: Iterable[Tensor],
        swa_decay_rate: float,
    ) -> "FusedAdamSWA":
        """One that goes on from a `torch.optim.Adam` of one group, with its options, moments and count."""
        if len(adam_optimizer.param_groups) != 1:
            raise ValueError(f"adam_optimizer has {len(adam_optimizer.param_groups)} groups, but it must have one.")
        (group,) = adam_optimizer.param_groups
        names = ("lr", "betas", "eps", "weight_decay", "amsgrad")
        if not group.keys() >= set(names):
            raise TypeError(f"adam_optimizer is a {type(adam_optimizer).__name__}, but it must be a torch.optim.Adam.")
        options = {name: group[name] for name in names}
        mode = AdamMathType.ApexAdamW if group.get("decoupled_weight_decay") else AdamMathType.PyTorchAdam
        optimizer = cls(fp32_params, bf16_params, swa_params, swa_decay_rate, adam_math_mode=mode, **options)
        optimizer.load_state_dict(adam_optimizer.state_dict())
        return optimizer

    @never_compiled
    def step(self, closure: Closure = None, grad_clip_scale: Scalar | None = None) -> Any:  # type: ignore[override]
        """Follow the gradients times `grad_clip_scale`, and leave them as they are. Returns what `closure` returns.

        A parameter without a gradient stays as it is, but is averaged like the others.
        """
        loss = evaluated(closure)
        (group,), (averaged,) = self.param_groups, self.swa_param_groups
        check_options(group)
        _check_alike("swa_params", averaged["params"], group["params"], _OF_AVERAGES)  # they may have been moved since
        active = {p: c for p, c in zip(group["params"], self.compute_param_groups[0]["params"]) if c.grad is not None}
        rows = Rows(0, {"params": list(active)}, [copy.grad for copy in active.values()], list(active.values()))
        rows.find_state(self.state, self._state_names, self._storage.new)
        step = Step(rows.batches(None), Plan(), grad_clip_scale, None, None, self._storage)
        step.plan.then(self._store_state, [rows])
        moments = Moments.of(group["betas"], self._count_step(step)[0], group["bias_correction"])
        options = (group["lr"], group["eps"], group["weight_decay"], self.adam_math_mode == AdamMathType.ApexAdamW)
        for batch in step.batches:
            adam(batch.lists, moments, *options, step.scale, stores_gradients=False, plan=step.plan)
        if averaged["n_averaged"]:
            step.plan.then(torch._foreach_lerp_, averaged["params"], group["params"], 1 - self.swa_decay_rate)
        else:
            scaling.copy(group["params"], averaged["params"], plan=step.plan)
        with torch.no_grad():
            step.plan.run()
        averaged["n_averaged"] += 1
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Of the compute parameters too."""
        super().zero_grad(set_to_none)
        drops = self.set_grad_none if set_to_none is None else set_to_none
        gradients.clear(self.compute_param_groups[0]["params"], drops)

    def add_param_group(self, param_group: Group) -> None:
        """Raises after construction, since there is only one group."""
        if self.param_groups:
            raise ValueError("FusedAdamSWA has one group. Give its constructor all the parameters.")
        super().add_param_group(param_group)

    def _finish_saving(self, saved: dict[str, Any]) -> None:
        super()._finish_saving(saved)
        saved["param_groups"][0]["n_averaged"] = self.swa_param_groups[0]["n_averaged"]

    def _read_group(self, group: Group, states: dict[Tensor, dict[str, Any]]) -> None:
        """NVIDIA Apex saves no `n_averaged`, but has averaged at each of the group's steps. torch.optim has at none."""
        group.setdefault("n_averaged", group.get("step", 0))
        counts = {state.pop("step") for state in states.values() if "step" in state}
        if "step" not in group and len(counts) > 1:
            raise ValueError(f"the parameters have taken {sorted(counts)} steps, but FusedAdamSWA has one count.")
        group.setdefault("step", max(counts, default=0))

    def _install(self, *arguments: Any) -> None:
        super()._install(*arguments)
        self.swa_param_groups[0]["n_averaged"] = int(self.param_groups[0].pop("n_averaged"))


def _check_parallel(masters: list[Tensor], copies: list[Tensor], averages: list[Tensor]) -> None:
    if not masters or not len(masters) == len(copies) == len(averages):
        raise ValueError(
            f"params, compute_params and swa_params have {len(masters)}, {len(copies)} and {len(averages)} entries, "
            "but they must be equally long, and not empty."
        )
    for index, (master, copy, average) in enumerate(zip(masters, copies, averages)):
        if not all(isinstance(entry, Tensor) for entry in (master, copy, average)):
            raise ValueError(f"entry {index} of one of the lists is no tensor. FusedAdamSWA takes no groups.")
    _check_alike("compute_params", copies, masters, _OF_COPIES)
    _check_alike("swa_params", averages, masters, _OF_AVERAGES)


def _check_alike(name: str, tensors: list[Tensor], masters: list[Tensor], attributes: tuple[str, ...]) -> None:
    for attribute in attributes:
        found, wanted = (list(map(operator.attrgetter(attribute), each)) for each in (tensors, masters))
        if found != wanted:
            index = list(map(operator.eq, found, wanted)).index(False)
            raise ValueError(
                f"{name}[{index}] has {attribute} {found[index]}, but params[{index}] has {wanted[index]}."
            )
