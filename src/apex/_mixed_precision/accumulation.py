"""An optimizer's gradients from one step to the next, as blocks of scaled backward passes add to them."""

import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from apex._mixed_precision import gradients
from apex._mixed_precision.groups import Family, MasteredGroups
from apex._mixed_precision.marks import Marks
from apex._mixed_precision.scaler import Scaler, inverse_of
from apex._ops.multi_tensor import Plan, Scalar
from apex._ops.precision import HALF_DTYPES

Share = tuple[list[Tensor], list[Tensor], list[Tensor]]  # parameters with masters, those masters, and the others


class Block(NamedTuple):
    """The scale of a `scale_loss` block. `name` is its loss_id, or None under the 2018 API."""

    scaler: Scaler
    revision: int
    scale: Scalar
    name: Hashable


class Accumulator(MasteredGroups):
    """Outside a block gradients are unscaled, and with the masters, unless the last block has been left open."""

    def __init__(self, optimizer: Any, use_masters: bool, family: Family | None = None) -> None:
        super().__init__(optimizer, use_masters, family)
        self.open_block: Block | None = None  # the block whose scale the gradients carry
        self.marks = Marks()
        self.depth = 0  # how many blocks are being run now

    def before_step(self) -> None:
        if self.depth:
            warnings.warn(
                "step() inside a scale_loss block finds no unscaled gradients. Call it afterwards.", stacklevel=5
            )
        super().before_step()
        for member in self.sharers or [self]:
            if member.open_block is not None and not member.depth:
                close_block(member.open_block, _open_together(member))

    def after_step(self) -> None:
        """The masters' gradients are spent, but for those that another optimizer may yet use."""
        owners = self.masters.masters
        gradients.clear([master for master in owners if id(master) not in self.shared] if self.shared else owners)
        self.watch()

    def forget(self, to_none: bool) -> None:
        super().forget(to_none)
        if not self.depth:
            self.open_block = None

    def discard(self) -> None:
        gradients.clear(self.masters.masters + self.plain)
        self.forget(to_none=True)

    def plan_opening(self, plan: Plan, block: Block, share: Share) -> None:
        """Bring the gradients that are already there to the block's scale, or put them aside."""
        models, _, plain = share
        piled, self._witness = self.open_block, gradients.Witness()
        plan.then(setattr, self, "open_block", block)
        if piled is not None:
            if (piled.scaler, piled.revision) != (block.scaler, block.revision):
                gradients.rescale(plan, models + plain, block.scale / piled.scale)
            return
        # Those that can carry the scale stay in view, so that DDP reduces what `no_sync` left behind.
        visible, hidden = [], {}
        for p, grad in zip(plain, gradients.of(plain)):
            if grad is not None:
                if grad.dtype in HALF_DTYPES or not gradients.is_ordinary(grad):
                    hidden[p] = grad.clone()  # a copy, since it may be a view of DDP's bucket
                else:
                    visible.append(p)
        if visible:  # an overflow that has been counted once must not be found again
            counted = self.marks.counted()
            gradients.rescale(plan, visible, block.scale, 0.0 if counted is None else counted)
        plan.then(gradients.clear, [*models, *hidden])
        plan.then(setattr, self, "_hidden", hidden)

    def plan_closing(self, plan: Plan, share: Share, flag: Tensor) -> None:
        """Unscale what the open block, and any that were left open before it, produced."""
        if self.open_block is not None:
            (models, owners, plain), inverse = share, inverse_of(self.open_block.scale)
            gradients.unscale(plan, models, owners, gradients.of(owners), inverse, flag)
            hidden = {p: grad.to(p.device) for p, grad in self._hidden.items()}
            earlier = list(map(hidden.get, plain)) if hidden else ()
            gradients.unscale(plan, plain, plain, earlier, inverse, flag)
            plan.then(vars(self).update, open_block=None, _hidden={})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "open_block": self.open_block, "marks": self.marks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        marks = state["marks"]  # in format 1, the flags themselves
        self.marks = Marks(any(marks.values())) if isinstance(marks, dict) else marks
        self.open_block, self._hidden, self.depth = state["open_block"], state.get("_hidden", {}), 0


def open_block(block: Block, members: Sequence[Accumulator]) -> None:
    """From here on, the gradients of `members` carry the block's scale."""
    for member in members:
        member.adopt()
        member.masters.before_backward()
    sharers = _sharers_of(members)
    for member in dict.fromkeys([*members, *sharers]):
        member.drop_cleared()
    for member in sharers:  # a shared gradient carries one scale, so all who have left it scaled go on together
        if member.open_block is not None and not member.depth:
            together = _open_together(member)
            if together != [other for other in sharers if other in members]:
                close_block(member.open_block, together)
    plan = Plan()
    for member, share in _shares(members):
        member.plan_opening(plan, block, share)
    plan.run()


def close_block(block: Block, members: Sequence[Accumulator], check: bool = True) -> None:
    """Unscale and, with `check`, update the scaler and mark the optimizers. After an error, the block is still open."""
    scaler, plan = block.scaler, Plan()
    scaler.clear_overflow_state()
    for member, share in _shares(members):
        if not member.depth:  # or else a block around this one will
            member.plan_closing(plan, share, scaler._overflow_buf)
    plan.run()
    if check and (overflow := scaler.advance()) is not None:
        for member in members:
            member.marks.add(scaler, block.name, overflow)
    leave_block(members)


def leave_block(members: Sequence[Accumulator]) -> None:
    for member in dict.fromkeys([*members, *_sharers_of(members)]):
        if not member.depth:
            member.watch()


def _sharers_of(members: Sequence[Accumulator]) -> list[Accumulator]:
    return list(dict.fromkeys([sharer for member in members for sharer in member.sharers]))


def _open_together(member: Accumulator) -> list[Accumulator]:
    return [other for other in member.sharers or [member] if other.open_block is member.open_block]


def _shares(members: Sequence[Accumulator]) -> Iterator[tuple[Accumulator, Share]]:
    """Each with the parameters that it answers for. A shared one falls to an outer block, or to its first holder."""
    sharers = _sharers_of(members)
    taken = {key for other in sharers if other.depth and other not in members for key in other.shared}
    for member in members:
        if not member.shared:
            yield member, (member.masters.models, member.masters.masters, member.plain)
    for member in sharers:
        if member in members:
            owners = [master for master in member.masters.masters if id(master) not in taken]
            yield member, (member.masters.models_of(owners), owners, [p for p in member.plain if id(p) not in taken])
            taken |= member.shared
