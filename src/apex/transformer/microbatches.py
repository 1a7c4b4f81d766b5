"""How many microbatches make up a step."""

import abc
from collections.abc import Sequence

from apex.transformer._checks import positive, share_of


class NumMicroBatchesCalculator(abc.ABC):
    """`get()` is the current global batch size // (micro batch size · data parallel size)."""

    num_micro_batches: int
    current_global_batch_size: int
    micro_batch_size: int

    def get(self) -> int:
        """The number of microbatches in a step."""
        return self.num_micro_batches

    def get_current_global_batch_size(self) -> int:
        """The number of samples in a step, over all replicas."""
        return self.current_global_batch_size

    @abc.abstractmethod
    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        """Follow the progress of training. With `consistency_check`, a batch that does not divide fails."""


class ConstantNumMicroBatches(NumMicroBatchesCalculator):
    """For a global batch that keeps its size, which micro batch size · data parallel size must divide."""

    def __init__(self, global_batch_size: int, micro_batch_size: int, data_parallel_size: int) -> None:
        self.num_micro_batches = _count(global_batch_size, micro_batch_size, data_parallel_size)
        self.current_global_batch_size, self.micro_batch_size = global_batch_size, micro_batch_size

    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        """Nothing depends on progress."""


class RampupBatchsizeNumMicroBatches(NumMicroBatchesCalculator):
    """The global batch grows from `start_batch_size` in equal steps, and is full after `ramup_samples` samples."""

    def __init__(
        self,
        start_batch_size: int,
        batch_size_increment: int,
        ramup_samples: int,
        global_batch_size: int,
        micro_batch_size: int,
        data_parallel_size: int,
    ) -> None:
        self.start_batch_size = positive("start_batch_size", start_batch_size)
        self.batch_size_increment = positive("batch_size_increment", batch_size_increment)
        self.micro_batch_size = positive("micro_batch_size", micro_batch_size)
        self.data_parallel_size = positive("data_parallel_size", data_parallel_size)
        if global_batch_size < start_batch_size:
            raise AssertionError(f"the batch cannot grow from {start_batch_size} to {global_batch_size}.")
        if ramup_samples < 0:
            raise AssertionError(f"ramup_samples is {ramup_samples}, but must not be negative.")
        self.global_batch_size, self.ramup_samples = global_batch_size, ramup_samples
        growth = f"the growth from {start_batch_size} to {global_batch_size}"
        self._increments = share_of(growth, global_batch_size - start_batch_size, batch_size_increment, "the increment")
        self.update(0, False)

    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        """Set the batch size that is due after `consumed_samples`."""
        size = self.global_batch_size
        if consumed_samples < self.ramup_samples:
            steps = int(consumed_samples * self._increments // self.ramup_samples)
            size = self.start_batch_size + steps * self.batch_size_increment
        if consistency_check:
            _count(size, self.micro_batch_size, self.data_parallel_size)
        self.current_global_batch_size = size
        self.num_micro_batches = size // (self.micro_batch_size * self.data_parallel_size)


def build_num_microbatches_calculator(
    rank: int,
    rampup_batch_size: Sequence[int | str] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> NumMicroBatchesCalculator:
    """`rampup_batch_size` is None, or [start, increment, samples]."""
    sizes = (global_batch_size, micro_batch_size, data_parallel_size)
    if rampup_batch_size is None:
        return ConstantNumMicroBatches(*sizes)
    if len(rampup_batch_size) != 3:
        raise AssertionError(f"rampup_batch_size is {rampup_batch_size}, but must be [start, increment, samples].")
    start, increment, samples = map(int, rampup_batch_size)
    return RampupBatchsizeNumMicroBatches(start, increment, samples, *sizes)


def _count(global_batch_size: int, micro_batch_size: int, data_parallel_size: int) -> int:
    return share_of(
        "the global batch size",
        positive("global_batch_size", global_batch_size),
        positive("micro_batch_size", micro_batch_size) * positive("data_parallel_size", data_parallel_size),
        f"the micro batch size of {micro_batch_size} times the data parallel size of {data_parallel_size}",
    )
