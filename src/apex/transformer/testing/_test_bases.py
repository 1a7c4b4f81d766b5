"""Base classes for tests that run on each rank of a process group."""

from typing import Any

import torch
import torch.distributed as dist

from apex._runtime.torch_private.spawning import SpawningTestCase


class DistributedTestBase(SpawningTestCase):
    """Each test runs in `world_size` processes, with `rank` set, its GPU current and the default group started.

    A subclass names the `DISTRIBUTED_BACKEND`. Without that backend, or GPUs enough for it, its tests are skipped.
    """

    DISTRIBUTED_BACKEND: str

    @property
    def world_size(self) -> int:
        """The number of GPUs, up to 4."""
        return min(torch.cuda.device_count(), 4)

    def setUp(self) -> None:
        """Start the processes, or skip the test if its backend or its GPUs are missing."""
        backend, gpus = self.DISTRIBUTED_BACKEND, torch.cuda.device_count()
        if not dist.is_backend_available(backend):
            self.skipTest(f"this PyTorch has no {backend} backend")
        if not self.world_size or (backend == "nccl" and gpus < self.world_size):
            self.skipTest(f"there are {gpus} GPUs, for a world_size of {self.world_size}")
        super().setUp()

    def run_test(self, test_name: str, parent_pipe: Any) -> None:
        """In each process: choose its GPU, join the default group and run the test."""
        if gpus := torch.cuda.device_count():
            torch.cuda.set_device(self.rank % gpus)
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group(self.DISTRIBUTED_BACKEND, store=store, rank=self.rank, world_size=self.world_size)
        dist.barrier()  # or a quick rank could leave while another still connects to it
        super().run_test(test_name, parent_pipe)


class NcclDistributedTestBase(DistributedTestBase):
    """On NCCL."""

    DISTRIBUTED_BACKEND = "nccl"


class UccDistributedTestBase(DistributedTestBase):
    """On UCC."""

    DISTRIBUTED_BACKEND = "ucc"
