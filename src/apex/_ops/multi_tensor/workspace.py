"""Memory for temporaries, taken before a series of writes begins so that none of them can run out of it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 16
# A GPU's allocator serves requests of up to 1 MiB from a pool of their own. This is room in it.
_SMALL_BYTES = 2**18


def padded(sizes: Iterable[int]) -> int:
    """How many elements tensors of these sizes take up, at most."""
    return sum(size + _ALIGNMENT for size in sizes)


def ensure_room(device: torch.device, sizes: Iterable[int]) -> None:
    """Raise now unless blocks of these many bytes can be had together. The allocator then has them ready."""
    blocks = [torch.empty(size, dtype=torch.uint8, device=device) for size in (*sizes, _SMALL_BYTES)]
    del blocks


class Workspace:
    """Hands out one buffer for each device, piece by piece. On a device without one, it allocates."""

    def __init__(self) -> None:
        self._buffers: dict[torch.device, dict[torch.dtype, Tensor]] = {}
        self.small: dict[torch.device, Tensor] = {}
        self.used = 0  # bytes. Setting it back gives up all that has been taken since

    def reserve(self, device: torch.device, size: int) -> None:
        """Have `size` bytes, for one user at a time."""
        if device not in self._buffers or len(self._buffers[device][torch.uint8]) < size:
            self._buffers.pop(device, None)
            rounded = -(-size // _ALIGNMENT) * _ALIGNMENT
            self._buffers[device] = {torch.uint8: torch.empty(rounded, dtype=torch.uint8, device=device)}

    def reserve_small(self, device: torch.device) -> None:
        """Make room for scalars, and for vectors with an entry for each tensor. Clearing `small` opens it."""
        if device.type != "cpu" and device not in self.small:
            self.small[device] = torch.empty(_SMALL_BYTES, dtype=torch.uint8, device=device)

    def like(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """`torch.empty_like`, for a dense tensor."""
        if (views := self._buffers.get(tensor.device)) is None:
            return torch.empty_like(tensor, dtype=dtype)
        return self._take(views, dtype, tensor.shape, tensor.stride(), tensor.numel())

    def flat(self, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if (views := self._buffers.get(device)) is None:
            return torch.empty(count, dtype=dtype, device=device)
        return self._take(views, dtype, (count,), (1,), count)

    def scalar(self, device: torch.device) -> Tensor:
        if (views := self._buffers.get(device)) is None:
            return torch.empty((), dtype=torch.float32, device=device)
        return self._take(views, torch.float32, (), (), 1)

    def _take(
        self, views: dict[torch.dtype, Tensor], dtype: torch.dtype, shape: Any, strides: Any, count: int
    ) -> Tensor:
        if dtype not in views:
            views[dtype] = views[torch.uint8].view(dtype)
        start, size = self.used, count * dtype.itemsize
        self.used = start + size + -size % _ALIGNMENT
        return views[dtype].as_strided(shape, strides, start // dtype.itemsize)
