"""An optimizer's parameter groups, with masters in the place of 16-bit parameters."""

import collections
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from apex._mixed_precision import gradients
from apex._mixed_precision.checkpoints import MASTER
from apex._mixed_precision.masters import Masters, are_same, widened
from apex._mixed_precision.witness import Witness, zeroed_unless
from apex._runtime.precision import HALF_DTYPES

# For as long as a master lives, also while a caller has taken it out of its group.
MODEL_OF: Any = WeakIdKeyDictionary()


class Family:
    """Optimizers that have one master for a parameter that they share, as they would have one float32 parameter."""

    def __init__(self) -> None:
        self._members: list[weakref.ref[Any]] = []

    def add(self, member: "MasteredGroups") -> None:
        self._members.append(weakref.ref(member))

    def __iter__(self) -> Iterator[Any]:
        return filter(None, [reference() for reference in self._members])

    def __reduce__(self) -> tuple[Any, ...]:
        """Those that are copied together join the copy."""
        return Family, ()


class MasteredGroups:
    """Puts masters in the place of an optimizer's 16-bit parameters, and lists both under Apex's names."""

    def __init__(self, optimizer: Any, use_masters: bool, family: Family | None = None) -> None:
        self.optimizer, self.use_masters = optimizer, use_masters
        self.masters = Masters()
        self.plain: list[Tensor] = []  # the parameters that the optimizer updates directly
        self.shared: set[int] = set()  # the ids of those in its groups that are also in another member's
        self._listed: list[Tensor] = []
        self._hidden: dict[Tensor, Tensor] = {}  # earlier gradients of plain ones, put aside while new ones arrive
        self._witness: Witness | None = None
        self._family = family or Family()
        self._family.add(self)

    @property
    def sharers(self) -> list[Any]:
        """The members that share any parameter, in the family's order, if this is one of them."""
        return [member for member in self._family if member.shared] if self.shared else []

    @property
    def device(self) -> torch.device | None:
        """That of a parameter. Its master may not have followed it there yet."""
        params = self.masters.models or self.plain
        return params[0].device if params else None

    def adopt(self) -> None:
        """Take in any change to `param_groups`, and any parameter that has come to need a master."""
        groups, state = self.optimizer.param_groups, self.optimizer.state
        listed = list(itertools.chain.from_iterable([group["params"] for group in groups]))
        if are_same(listed, self._listed) and not (self.use_masters and self._lacking_masters(self.plain)):
            return
        wanting = {id(p): p for p in self._lacking_masters(listed) if p not in MODEL_OF} if self.use_masters else {}
        in_use = [*state, *(master for member in self._family for master in member.masters.masters)]
        known = {id(MODEL_OF[master]): master for master in in_use if master in MODEL_OF}
        masters = {key: known[key] if key in known else _new_master(p, state.get(p)) for key, p in wanting.items()}
        states = {key: _widened_state(state[p]) for key, p in wanting.items() if p in state}
        for key, widened_entries in states.items():
            entry = state[masters[key]] = state.pop(wanting[key])
            entry.update(widened_entries)
            entry.pop(MASTER, None)
        MODEL_OF.update((masters[key], p) for key, p in wanting.items())
        for group in groups if masters else ():
            group["params"][:] = [masters.get(id(p), p) for p in group["params"]]
        self._list([masters.get(id(p), p) for p in listed])

    def join(self, other: "MasteredGroups") -> None:
        """For optimizers of separate `initialize` calls that meet in one block."""
        if self._family is not other._family:
            for member in list(self._family):
                member._family = other._family
                other._family.add(member)
            self._list(self._listed)

    def take_over(self, masters: Masters) -> None:
        """Of a copied optimizer, whose groups hold them already."""
        self.masters = masters
        MODEL_OF.update(zip(masters.masters, masters.models))

    def before_step(self) -> None:
        """Leave the groups with the weights and the gradients that a step is to use."""
        self.adopt()
        self.drop_cleared(spares_edited=True)
        self.masters.settle()

    def forget(self, to_none: bool) -> None:
        """The gradients that the optimizer's own `zero_grad` cannot reach."""
        self._hidden, self._witness = {}, None
        gradients.clear(self.masters.models, to_none)

    def watch(self) -> None:
        """Remember the model's gradients, wherever others are kept apart from them."""
        self._witness, apart = None, [*[master.grad for master in self.masters.masters], *self._hidden.values()]
        if apart:
            self._witness = Witness([*self.masters.models, *self._hidden], apart)

    def drop_cleared(self, spares_edited: bool = False) -> None:
        """Do to the gradients that are kept apart what `model.zero_grad()` has done to the model's.

        One that the caller has replaced is the caller's. So, if it `spares_edited`, is one that was written in place.
        """
        if self._witness is not None and (cleared := self._witness.find_cleared()) is not None:
            (dropped, written, largest), master_of = cleared, dict(zip(self.masters.models, self.masters.masters))

            def apart_from(p: Tensor) -> Any:
                return master_of[p].grad if p in master_of else self._hidden.get(p)

            def keep_apart(p: Tensor, grad: Any) -> None:
                if p in master_of:
                    master_of[p].grad = grad
                elif grad is None:
                    self._hidden.pop(p, None)
                else:
                    self._hidden[p] = grad

            untouched = self._witness.untouched(apart_from, spares_edited)
            for p in untouched.intersection(dropped):
                keep_apart(p, None)
            if written := [p for p in written if p in untouched]:
                for p, grad in zip(written, zeroed_unless(list(map(apart_from, written)), largest)):
                    keep_apart(p, grad)
            self._witness = None

    def check_new(self, group: Any) -> None:
        """The optimizer's own check for repeated parameters sees only their masters."""
        self.adopt()
        params = group.get("params") if isinstance(group, dict) else None
        if params is not None and not isinstance(params, (Tensor, set)):
            params = group["params"] = list(params)
        named = [params] if isinstance(params, Tensor) else params or ()
        if not set(self.masters.models).isdisjoint(p[1] if isinstance(p, tuple) else p for p in named):
            raise ValueError("some parameters appear in more than one parameter group.")

    def _lacking_masters(self, params: list[Tensor]) -> list[Tensor]:
        return [p for p in params if p.dtype in HALF_DTYPES and p.requires_grad]

    def _list(self, listed: list[Tensor]) -> None:
        distinct = list(dict.fromkeys(listed))
        owners = [p for p in distinct if p in MODEL_OF]
        self.masters.track([MODEL_OF[master] for master in owners], owners)
        self._listed, self.plain = listed, [p for p in distinct if p not in MODEL_OF]
        held = {member: set(map(id, member._listed)) for member in self._family}
        holders = collections.Counter(itertools.chain.from_iterable(held.values()))
        for member, keys in held.items():
            member.shared = {key for key in keys if holders[key] > 1}

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("optimizer", "use_masters", "masters", "_listed", "_family")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The optimizer may still be empty."""
        MasteredGroups.__init__(self, state["optimizer"], state["use_masters"], state.get("_family"))
        self.take_over(state["masters"])
        self._list(state["_listed"])

    # The lists that callers read, under NVIDIA Apex's names.

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        lists = [group["params"] for group in self.optimizer.param_groups]
        return [[p for p, model in zip(its, self.masters.models_of(its)) if model is not None] for its in lists]

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        return list(map(self.masters.models_of, self.fp32_from_fp16_groups))

    @property
    def fp32_from_fp32_groups(self) -> list[list[Tensor]]:
        plain = set(self.all_fp32_params)
        return [[p for p in group["params"] if p in plain] for group in self.optimizer.param_groups]

    @property
    def all_fp16_params(self) -> list[Tensor]:
        return self.masters.models if self.use_masters else [p for p in self.plain if p.dtype in HALF_DTYPES]

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        return self.masters.masters

    @property
    def all_fp32_params(self) -> list[Tensor]:
        return [p for p in self.plain if p.dtype not in HALF_DTYPES]

    @property
    def all_fp32_from_fp32_params(self) -> list[Tensor]:
        return [p for p in self.all_fp32_params if p.requires_grad]


def _new_master(parameter: Tensor, state: Any) -> Tensor:
    """A Parameter, so that a module can hold it. The optimizer may already have a master of its own."""
    own = state.get(MASTER) if isinstance(state, dict) else None
    return nn.Parameter(widened(parameter) if own is None else own)


def _widened_state(entry: dict[str, Any]) -> dict[str, Any]:
    return {name: value.float() for name, value in entry.items() if getattr(value, "dtype", None) in HALF_DTYPES}
