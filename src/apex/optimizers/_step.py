"""One step's checked work, as an update rule gets it."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from torch import Tensor

from apex._ops.multi_tensor import Plan, Scalar
from apex._runtime.upload import is_capturing
from apex.optimizers._batches import Batch, Rows
from apex.optimizers._clipping import Clipping
from apex.optimizers._storage import Storage


@dataclasses.dataclass
class Step:
    """A rule writes nothing itself: it adds to `plan`, which runs once everything has been checked and allocated."""

    batches: list[Batch]
    plan: Plan
    scale: Scalar | None  # gradients are to be multiplied by it
    skip: Tensor | None  # if it is not zero, nothing may change
    clipping: Clipping | None
    storage: Storage
    _advanced: dict[int, Any] = dataclasses.field(default_factory=dict)

    @property
    def factor(self) -> Scalar:
        return 1.0 if self.scale is None else self.scale

    def advanced(self, count: Any, is_used: bool) -> Any:
        """What `count` is from this step on: one more, unless it is skipped. The caller has it stored.

        A tensor is advanced in place, once however many hold it. A number moves to the device if only that knows
        whether the step happens. `is_used` says whether the update depends on it.
        """
        if isinstance(count, Tensor):
            if id(count) not in self._advanced:
                self._advanced[id(count)] = count
                self.plan.then(count.add_, 1 if self.skip is None else (self.skip == 0).to(count.device))
            return count
        if is_used and self.batches and is_capturing(self.batches[0].params[0].device):
            raise RuntimeError(
                "this optimizer counts its steps on the host, where a CUDA graph cannot. "
                "Use FusedAdam(capturable=True) or FusedMixedPrecisionLamb, or first take one step under amp."
            )
        return count + 1 if self.skip is None else (self.skip == 0).int() + count


class UpdateRule(Protocol):
    def _labels(self, rows: Rows) -> Sequence[Hashable] | None:
        """Parameters with different labels go into different batches."""

    def _update(self, step: Step) -> None:
        """Add the update to the step's plan."""
