"""What a step is told about mixed precision."""

from typing import NamedTuple

from torch import Tensor

from apex._mixed_precision.masters import Masters
from apex._ops.multi_tensor import Scalar, beside


class StepContext(NamedTuple):
    """The `context` of a fused optimizer's `step`. None stands for what does not apply."""

    inverse_scale: Scalar | None = None  # gradients are to be multiplied by it
    overflow: Tensor | None = None  # 0-dim. If it is not zero, the step changes nothing
    masters: Masters | None = None  # the groups hold these, and the step rounds them into the model

    def scaled(self, factor: Scalar | None) -> "StepContext":
        """With gradients multiplied by `factor` as well."""
        if factor is None:
            return self
        before = self.inverse_scale
        return self._replace(inverse_scale=factor if before is None else before * beside(before, factor))

    def skipped_by(self, overflow: Tensor | None) -> "StepContext":
        """With one more flag."""
        if overflow is None:
            return self
        overflow = overflow.reshape(())
        return self._replace(overflow=overflow if self.overflow is None else overflow + self.overflow.to(overflow))


PLAIN = StepContext()
