"""An optimizer's gradients from one step to the next, as blocks of scaled backward passes add to them."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from apex._mixed_precision import gradients
from apex._mixed_precision.groups import Family, MasteredGroups
from apex._mixed_precision.marks import Marks
from apex._mixed_precision.scaler import Scaler, inverse_of
from apex._ops.multi_tensor import AT_ONCE, Plan, Scalar
from apex._runtime.precision import HALF_DTYPES

Share = tuple[list[Tensor], list[Tensor], list[Tensor]]  # parameters with masters, those masters, and the others


class Block(NamedTuple):
    """The scale of a `scale_loss` block. `name` is its loss_id, or None under the 2018 API."""

    scaler: Scaler
    revision: int
    scale: Scalar
    name: Hashable


class Accumulator(MasteredGroups):
    """Outside a block gradients are unscaled, and with the masters, unless the last block has been left open."""

    has_stepped = False  # since its gradients last grew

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
        for member in self.sharers if self.shared else [self]:
            if member.open_block is not None and not member.depth:
                member.drop_cleared()
                Team(member.open_with()).close(member.open_block)

    def after_step(self) -> None:
        """The masters' gradients are spent. A shared one is kept until its other holders have stepped too."""
        owners, self._witness, self.has_stepped = self.masters.masters, None, True
        if not self.shared:
            gradients.clear(owners)
            return
        awaited = {key for other in self.sharers if not other.has_stepped for key in other.shared}
        gradients.clear([master for master in owners if id(master) not in awaited])
        if (counted := self.marks.counted()) is not None:  # those holders are marked too, but this one is no longer
            gradients.rescale(AT_ONCE, [master for master in owners if id(master) in awaited], 1.0, counted)
        for member in self.sharers:
            member.watch()

    def open_with(self) -> list["Accumulator"]:
        """Those whose shared gradients carry the scale of the same open block, this one included."""
        return [other for other in self.sharers or [self] if other.open_block is self.open_block]

    def forget(self, to_none: bool) -> None:
        super().forget(to_none)
        if not self.depth:
            self.open_block = None

    def discard(self) -> None:
        gradients.clear(self.masters.masters + self.plain)
        self.forget(to_none=True)

    def plan_opening(self, plan: Plan, block: Block, share: Share) -> None:
        """Bring the gradients that are already there to the block's scale, or put them aside."""
        (models, _, plain), piled = share, self.open_block
        if piled is not None:
            if (piled.scaler, piled.revision) != (block.scaler, block.revision):
                gradients.rescale(plan, models + plain, block.scale / piled.scale)
            plan.then(self._enter, block, self._hidden, [])
            return
        # Those that can carry the scale stay in view, so that DDP reduces what `no_sync` left behind.
        visible, hidden = [p for p in plain if p.grad is not None], {}
        if visible:
            grads: list[Any] = [p.grad for p in visible]
            if not (gradients.are_ordinary(grads) and {grad.dtype for grad in grads}.isdisjoint(HALF_DTYPES)):
                apart = [
                    (p, g) for p, g in zip(visible, grads) if g.dtype in HALF_DTYPES or not gradients.is_ordinary(g)
                ]
                hidden = {p: grad.clone() for p, grad in apart}  # a copy, since it may be a view of DDP's bucket
                visible = [p for p in visible if p not in hidden]
            counted = self.marks.counted()  # an overflow that has been counted once must not be found again
            gradients.rescale(plan, visible, block.scale, 0.0 if counted is None else counted)
        plan.then(self._enter, block, hidden, [*models, *hidden])

    def plan_closing(self, plan: Plan, share: Share, flag: Tensor) -> None:
        """Unscale what the open block, and any that were left open before it, produced."""
        if self.open_block is not None:
            (models, owners, plain), inverse = share, inverse_of(self.open_block.scale)
            if models:
                gradients.unscale(plan, models, owners, [master.grad for master in owners], inverse, flag)
            if plain:
                hidden = {p: grad.to(p.device) for p, grad in self._hidden.items()}
                gradients.unscale(plan, plain, plain, list(map(hidden.get, plain)) if hidden else (), inverse, flag)
            plan.then(self._enter, None, {}, [])

    def _enter(self, block: Block | None, hidden: dict[Tensor, Tensor], cleared: list[Tensor]) -> None:
        self.open_block, self._hidden, self._witness = block, hidden, None
        for p in cleared:
            p.grad = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "open_block": self.open_block, "marks": self.marks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        marks = state["marks"]  # in format 1, the flags themselves
        self.marks = Marks(any(marks.values())) if isinstance(marks, dict) else marks
        self.open_block, self._hidden, self.depth = state["open_block"], state.get("_hidden", {}), 0


class Team:
    """The optimizers of one block. A parameter that several hold falls to an outer block, or to the first of them."""

    def __init__(self, members: Sequence[Accumulator]) -> None:
        self.members = members
        for member in members:
            member.adopt()
        for member in members[1:]:
            member.join(members[0])
        self._sharers = list(dict.fromkeys([sharer for m in members if m.shared for sharer in m.sharers]))
        self._involved = list(dict.fromkeys([*members, *self._sharers]))

    def _shares(self) -> list[tuple[Accumulator, Share]]:
        shares = [(m, (m.masters.models, m.masters.masters, m.plain)) for m in self.members if m not in self._sharers]
        taken = {key for other in self._sharers if other.depth and other not in self.members for key in other.shared}
        for member in self._sharers:
            if member in self.members:
                owners = [master for master in member.masters.masters if id(master) not in taken]
                plain = [p for p in member.plain if id(p) not in taken]
                shares.append((member, (member.masters.models_of(owners), owners, plain)))
                taken |= member.shared
        return shares

    def open(self, block: Block) -> None:
        """From here on, the gradients carry the block's scale."""
        for member in self._involved:
            member.masters.before_backward()
            member.drop_cleared()
        for member in self._sharers:  # a shared gradient has one scale, so those who left it scaled go on together
            is_left_open = member.open_block is not None and not member.depth
            if is_left_open and member.open_with() != [other for other in self._sharers if other in self.members]:
                Team(member.open_with()).close(member.open_block)
        plan = Plan()
        for member, share in self._shares():
            member.plan_opening(plan, block, share)
        plan.run()

    def close(self, block: Block, check: bool = True) -> None:
        """Unscale and, with `check`, update the scaler and mark the optimizers. After an error, it is still open."""
        scaler, plan = block.scaler, Plan()
        scaler.clear_overflow_state()
        for member, share in self._shares():
            if not member.depth:  # or else a block around this one will
                member.plan_closing(plan, share, scaler._overflow_buf)
        plan.run()
        held = {key for member in self.members for key in member.shared}
        reached = [m for m in self._involved if m in self.members or not held.isdisjoint(m.shared)]
        for member in reached:
            member.has_stepped = False
        if check and len(reached) == 1:
            self.members[0].marks.advance(scaler, block.name)
        elif check and (overflow := scaler.advance()) is not None:
            for member in reached:
                member.marks.add(scaler, block.name, overflow)
        self.leave()

    def leave(self) -> None:
        for member in self._involved:
            if not member.depth:
                member.watch()
