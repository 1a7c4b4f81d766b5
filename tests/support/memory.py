"""Running out of memory, on any device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(values):
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor) and not value.is_sparse]
    return {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}


class _Allocations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, known = function(*args, **(kwargs or {})), _storages((args, kwargs))
        for address, tensor in _storages(result).items():
            if address not in known:
                self.allocate(tensor)
        return result


class FailingAllocations(_Allocations):
    """Of the tensors with at least `least` elements, only the first `allowed` can be had."""

    def __init__(self, allowed, least):
        super().__init__()
        self.allowed, self.least = allowed, least

    def allocate(self, tensor):
        if tensor.numel() >= self.least:
            self.allowed -= 1
            if self.allowed < 0:
                raise torch.OutOfMemoryError


class Budget(_Allocations):
    """New tensors may take up this many bytes at a time."""

    def __init__(self, size):
        super().__init__()
        self.left = size

    def allocate(self, tensor):
        storage = tensor.untyped_storage()
        if storage.nbytes() > self.left:
            raise torch.OutOfMemoryError
        self.left -= storage.nbytes()
        weakref.finalize(storage, self.free, storage.nbytes())

    def free(self, size):
        self.left += size
