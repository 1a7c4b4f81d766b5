"""The sharded Adam of MLPerf's Transformer and GNMT."""

from apex.contrib.optimizers._sharded.adam_2020 import Adam2020


class DistributedFusedAdamV2(Adam2020):
    __doc__ = Adam2020.__doc__

    @property
    def L2_grad_norm(self) -> float | None:
        """G, from the last `complete_reductions` or `step`. None without `compute_L2_grad_norm`."""
        return self._L2_grad_norm.item() if self._shows_norm else None

    @property
    def peek_overflow(self) -> bool:
        """Whether the last step was skipped."""
        return bool(self._was_skipped)

    @property
    def has_overflow(self) -> bool:
        """`peek_overflow`, which is False after this has been read."""
        was_skipped, self._was_skipped = self.peek_overflow, False
        return was_skipped
