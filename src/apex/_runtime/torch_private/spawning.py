"""PyTorch's base class for tests on several processes. Importing it changes global settings, and needs expecttest."""

from torch.testing._internal.common_distributed import MultiProcessTestCase


class SpawningTestCase(MultiProcessTestCase):
    """Runs each test in `world_size` new processes, through `run_test`."""

    def setUp(self) -> None:
        super().setUp()
        self._spawn_processes()
