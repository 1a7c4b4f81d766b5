"""Samplers that yield one data parallel rank's lists of indices."""

from collections.abc import Iterator

import torch

from apex.transformer._checks import positive


class _Sampler:
    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        local_minibatch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
    ) -> None:
        self.total_samples = positive("total_samples", total_samples)
        self.data_parallel_size = positive("data_parallel_size", data_parallel_size)
        if not 0 <= data_parallel_rank < data_parallel_size:
            raise AssertionError(
                f"data_parallel_rank is {data_parallel_rank}, but there are {data_parallel_size} ranks."
            )
        if consumed_samples < 0:
            raise AssertionError(f"consumed_samples is {consumed_samples}, but must not be negative.")
        self.consumed_samples, self.data_parallel_rank = consumed_samples, data_parallel_rank
        self.local_minibatch_size = local_minibatch_size

    def __len__(self) -> int:
        return self.total_samples

    @property
    def local_minibatch_size(self) -> int:
        """The length of this rank's batches. A new value holds from the next batch on."""
        return self._local_minibatch_size

    @local_minibatch_size.setter
    def local_minibatch_size(self, size: int) -> None:
        self._local_minibatch_size = positive("local_minibatch_size", size)

    @property
    def _block(self) -> int:
        return self.local_minibatch_size * self.data_parallel_size


class MegatronPretrainingSampler(_Sampler):
    """Walks through the samples in order, from `consumed_samples`."""

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        local_minibatch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
        drop_last: bool = True,
    ) -> None:
        super().__init__(total_samples, consumed_samples, local_minibatch_size, data_parallel_rank, data_parallel_size)
        if consumed_samples >= total_samples:
            raise AssertionError(f"no samples are left: {consumed_samples} of {total_samples} have been consumed.")
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[int]]:
        position = self.consumed_samples
        while self.total_samples - position >= (self._block if self.drop_last else 1):
            start = position + self.data_parallel_rank * self.local_minibatch_size
            position += self._block
            if start < self.total_samples:
                yield list(range(start, min(start + self.local_minibatch_size, self.total_samples)))


class MegatronPretrainingRandomSampler(_Sampler):
    """Gives each rank a fixed stretch of the samples, shuffled anew in each epoch. Counts what it yields.

    An iteration ends with the epoch's last whole batch. Samples that are left over, as after a change of the batch
    size, start the next one.
    """

    def __iter__(self) -> Iterator[list[int]]:
        stretch = self.total_samples // self._block * self.local_minibatch_size
        if not stretch:
            raise AssertionError(f"total_samples is {self.total_samples}, less than one batch of {self._block}.")
        self.epoch, consumed = divmod(self.consumed_samples, stretch * self.data_parallel_size)
        order, position = self._shuffled(stretch)[consumed // self.data_parallel_size :], 0
        if len(order) < self.local_minibatch_size:  # or the count would never reach the next epoch
            self.epoch += 1
            order = torch.cat([order, self._shuffled(stretch)])
        while (end := position + self.local_minibatch_size) <= len(order):
            self.consumed_samples += self._block
            yield order[position:end].tolist()
            position = end

    def _shuffled(self, stretch: int) -> torch.Tensor:
        order = torch.randperm(stretch, generator=torch.Generator().manual_seed(self.epoch), device="cpu")
        return order + self.data_parallel_rank * stretch
