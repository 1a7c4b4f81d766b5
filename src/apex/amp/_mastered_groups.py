"""An optimizer's parameter groups, with masters in the place of 16-bit parameters."""

import itertools
import operator
from typing import Any

from torch import Tensor

from apex._master_weights import MasterWeights, move_state
from apex._ops.precision import HALF_DTYPES


class MasteredGroups:
    """Puts masters in the place of an optimizer's 16-bit parameters, and lists both under Apex's names."""

    def __init__(self, optimizer: Any, use_masters: bool) -> None:
        self.optimizer, self.use_masters = optimizer, use_masters
        self.masters = MasterWeights()
        self.models: list[Tensor] = []  # the parameters with masters, and
        self.owners: list[Tensor] = []  # those masters
        self.plain: list[Tensor] = []  # the parameters that the optimizer updates directly
        self._listed: list[Tensor] = []
        self._frozen: list[Tensor] = []

    def adopt(self) -> None:
        """Take in any change to `param_groups`, and any 16-bit parameter that is no longer frozen."""
        groups, state = self.optimizer.param_groups, self.optimizer.state
        listed = list(itertools.chain.from_iterable(group["params"] for group in groups))
        is_same = len(listed) == len(self._listed) and all(map(operator.is_, listed, self._listed))
        if is_same and not any(p.requires_grad for p in self._frozen):
            return
        for group in groups if self.use_masters else ():
            for index, p in enumerate(group["params"]):
                if p.dtype in HALF_DTYPES and p.requires_grad:
                    known = self.masters.master_of.get(p)
                    master = group["params"][index] = self.masters.add(p) if known is None else known
                    move_state(state, p, master)
        self._listed = [p for group in groups for p in group["params"]]
        self.owners = [p for p in self._listed if p in self.masters.model_of]
        self.models = [self.masters.model_of[master] for master in self.owners]
        self.plain = [p for p in self._listed if p not in self.masters.model_of]
        self._frozen = [p for p in self.plain if p.dtype in HALF_DTYPES and self.use_masters]

    def check_new(self, group: Any) -> None:
        """The optimizer's own check for repeated parameters sees only their masters."""
        params = group.get("params") if isinstance(group, dict) else None
        if params is not None and not isinstance(params, (Tensor, set)):
            params = group["params"] = list(params)
        named = [params] if isinstance(params, Tensor) else params or ()
        if not set(self.models).isdisjoint(p[1] if isinstance(p, tuple) else p for p in named):
            raise ValueError("some parameters appear in more than one parameter group.")

    # The lists that callers read, under NVIDIA Apex's names.

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        return [[p for p in group["params"] if p in self.masters.model_of] for group in self.optimizer.param_groups]

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        return [[self.masters.model_of[master] for master in group] for group in self.fp32_from_fp16_groups]

    @property
    def fp32_from_fp32_groups(self) -> list[list[Tensor]]:
        plain = set(self.all_fp32_params)
        return [[p for p in group["params"] if p in plain] for group in self.optimizer.param_groups]

    @property
    def all_fp16_params(self) -> list[Tensor]:
        return self.models if self.use_masters else [p for p in self.plain if p.dtype in HALF_DTYPES]

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        return self.owners

    @property
    def all_fp32_params(self) -> list[Tensor]:
        return [p for p in self.plain if p.dtype not in HALF_DTYPES]

    @property
    def all_fp32_from_fp32_params(self) -> list[Tensor]:
        return [p for p in self.all_fp32_params if p.requires_grad]
