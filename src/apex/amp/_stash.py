"""What amp keeps for each optimizer: its masters, its gradients between blocks, and its overflow marks."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._ops.multi_tensor import Scalar
from apex._ops.precision import HALF_DTYPES
from apex.amp import _gradients
from apex.amp._mastered_groups import MasteredGroups
from apex.amp.scaler import LossScaler


class Block(NamedTuple):
    """The scale of a `scale_loss` block. `name` is its loss_id, or None under the 2018 API."""

    scaler: LossScaler
    revision: int
    scale: Scalar
    name: Hashable


class Stash(MasteredGroups):
    """`optimizer._amp_stash`. Outside a block gradients are unscaled, unless the last block delayed that."""

    def __init__(self, optimizer: Any, use_masters: bool) -> None:
        super().__init__(optimizer, use_masters)
        self.lazy_init_called = False
        self.open_block: Block | None = None  # the block whose scale the gradients carry
        self.marks: dict[tuple[LossScaler, Hashable], Tensor] = {}  # each loss's overflow since the last step
        self.depth = 0  # how many blocks are being run now
        self.last_overflow: Tensor | None = None
        self._hidden: dict[Tensor, Tensor] = {}
        self._has_begun = False

    def lazy_init(self) -> None:
        """Read the masters from the model, unless that has been done."""
        self.adopt()
        self.masters.follow_model(everywhere=not self.lazy_init_called)
        self.lazy_init_called = True

    def prepare(self) -> None:
        """Before the first block or step, take in writes through `.data` too, such as a broadcast."""
        self.adopt()
        if not self._has_begun:
            self.masters.follow_model(everywhere=True)
            self._has_begun = self.lazy_init_called = True

    def begin(self, block: Block) -> None:
        """Bring the gradients that are already there to the block's scale, or put them aside."""
        self.prepare()
        piled, self.open_block = self.open_block, block
        if piled is not None:
            if (piled.scaler, piled.revision) != (block.scaler, block.revision):
                _gradients.rescale(self.models + self.plain, block.scale / piled.scale)
            return
        for p in self.models:
            p.grad = None
        # Those that can carry the scale stay in view, so that DDP reduces what `no_sync` left behind.
        visible = []
        for p in self.plain:
            if (grad := p.grad) is None:
                continue
            if grad.dtype in HALF_DTYPES or not _gradients.is_ordinary(grad):
                self._hidden[p], p.grad = grad.clone(), None  # a copy, since it may be a view of DDP's bucket
            else:
                visible.append(p)
        if visible:  # an overflow that has been counted once must not be found again
            counted = self.overflow() if self.marks else self.last_overflow
            _gradients.rescale(visible, block.scale, 0.0 if counted is None else counted)

    def finish(self, flag: Tensor | None) -> None:
        """Unscale what the open block, and any delayed ones before it, produced."""
        block, hidden, self.open_block, self._hidden = self.open_block, self._hidden, None, {}
        if block is not None:
            earlier = [master.grad for master in self.owners]
            earlier += map(hidden.get, self.plain) if hidden else [None] * len(self.plain)
            _gradients.unscale(self.models + self.plain, self.owners + self.plain, earlier, 1 / block.scale, flag)

    def forget_gradients(self) -> None:
        self._hidden = {}
        if not self.depth:
            self.open_block = None

    def mark(self, block: Block, overflow: Tensor) -> None:
        before = self.marks.get((block.scaler, block.name))
        self.marks[block.scaler, block.name] = overflow if before is None else torch.maximum(before, overflow)

    def overflow(self) -> Tensor | None:
        """Whether the next step is to be skipped, as a 0-dim float32. None if no dynamic scaler has had a say."""
        flags = list(self.marks.values())
        if len(flags) > 1:
            return torch.stack([flag.to(flags[0].device) for flag in flags]).amax()
        return flags[0] if flags else None

    @property
    def already_patched(self) -> bool:
        """Apex's name for: the next step will be skipped."""
        return bool(self.overflow())

    @already_patched.setter
    def already_patched(self, is_marked: bool) -> None:
        if not is_marked:
            self.marks = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copied or unpickled optimizer is under amp too."""
        from apex.amp._optimizer import patch_methods

        vars(self).update(state)
        patch_methods(self.optimizer)
