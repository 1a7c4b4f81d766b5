"""Flat buffers on the device that tensors are copied into one after another."""

import torch
from torch import Tensor

from apex.transformer._checks import positive
from apex.transformer._device import current_device


class MemoryBuffer:
    """Room for `numel` elements, which `add` fills from the front until `reset`. `track_usage` has no effect."""

    def __init__(self, name: str, numel: int, dtype: torch.dtype, track_usage: bool) -> None:
        self.name, self.numel, self.dtype, self.track_usage = name, numel, dtype, track_usage
        self.data = torch.empty(numel, dtype=dtype, device=current_device())
        self._used = 0

    def reset(self) -> None:
        """Make the whole buffer free again."""
        self._used = 0

    def is_in_use(self) -> bool:
        """Whether any of it has been handed out since the last `reset`."""
        return self._used > 0

    def numel_in_use(self) -> int:
        """The number of elements handed out since the last `reset`."""
        return self._used

    def add(self, tensor: Tensor) -> Tensor:
        """Copy `tensor` into the next free elements, and return them in its shape."""
        start, end = self._used, self._used + tensor.numel()
        if tensor.dtype != self.dtype:
            raise AssertionError(f"the tensor has dtype {tensor.dtype}, but buffer {self.name!r} holds {self.dtype}.")
        if end > self.numel:
            raise AssertionError(f"buffer {self.name!r} has room for {self.numel - start} elements, not {end - start}.")
        # Through `.data`, so that autograd does not take one copy for a change to all the earlier ones.
        stored = self.data.data[start:end].view(tensor.shape).copy_(tensor)
        self._used = end
        return stored

    def get_data(self) -> Tensor:
        """The elements in use."""
        return self.data[: self._used]


class RingMemBuffer:
    """Several buffers that are handed out in turn."""

    def __init__(self, name: str, num_buffers: int, numel: int, dtype: torch.dtype, track_usage: bool) -> None:
        self.num_buffers = positive("num_buffers", num_buffers)
        self.buffers = [MemoryBuffer(f"{name} {index}", numel, dtype, track_usage) for index in range(num_buffers)]
        self._next = 0

    def get_next_buffer(self) -> MemoryBuffer:
        """The next buffer in turn. Raises if that is still in use."""
        buffer = self.buffers[self._next]
        if buffer.is_in_use():
            raise AssertionError(f"buffer {buffer.name!r} is still in use. Reset it first.")
        self._next = (self._next + 1) % self.num_buffers
        return buffer


_buffers: dict[str, MemoryBuffer] = {}


def allocate_mem_buff(name: str, numel: int, dtype: torch.dtype, track_usage: bool) -> MemoryBuffer:
    """A new buffer, which `get_mem_buff` finds by its name."""
    if name in _buffers:
        raise AssertionError(f"there is a buffer named {name!r} already.")
    _buffers[name] = MemoryBuffer(name, numel, dtype, track_usage)
    return _buffers[name]


def get_mem_buff(name: str) -> MemoryBuffer:
    """The buffer that `allocate_mem_buff` made under this name."""
    if name not in _buffers:
        raise KeyError(f"there is no buffer named {name!r}. Call allocate_mem_buff first.")
    return _buffers[name]
