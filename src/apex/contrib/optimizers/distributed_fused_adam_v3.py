"""`DistributedFusedAdamV2`, with another way to ask about overflows."""

from apex.contrib.optimizers._sharded.adam_2020 import Adam2020


class DistributedFusedAdamV3(Adam2020):
    __doc__ = Adam2020.__doc__

    @property
    def L2_grad_norm(self) -> float:
        """G, from the last `complete_reductions` or `step`."""
        return self._L2_grad_norm.item()

    @property
    def has_overflow(self) -> bool:
        """Whether G is not finite."""
        return bool(self._overflow_buf)
