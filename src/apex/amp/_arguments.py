"""Casts the arguments of a forward. That makes copies, so what it writes into them is carried back to the caller's."""

import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from apex._runtime.nested import is_container, is_same, map_items
from apex._runtime.torch_private import is_plain_eager

Restore = Callable[[Any], Any]


def cast_leaf(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype=dtype) if value.is_floating_point() else value
    return value.to(dtype) if is_castable(value) else value


def is_castable(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "to", None))


class CastArguments:
    """The copies made for one call. An object that is passed twice has one copy."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.copies: dict[Any, tuple[Any, Any]] = {}  # by the original's identity: the original and its copy
        self.tensors: list[tuple[Tensor, Tensor, int]] = []  # original, copy, and its count of writes
        self.containers: list[tuple[Any, Any, Any, Any]] = []  # original, copy, and its items and attributes

    def cast(self, value: Any) -> Any:
        if (key := _identity(value)) in self.copies:
            return self.copies[key][1]
        if isinstance(value, Tensor):
            copy = self._cast_tensor(value)
        elif not is_container(value):
            copy = cast_leaf(self.dtype, value)
        else:
            copy = map_items(self.cast, value)
            if not is_same(copy, value):
                self.containers.append((value, copy, _items(copy), _attributes(copy)))
        if key is not None:
            self.copies[key] = value, copy
        return copy

    def write_back(self) -> None:
        if written := [(tensor, copy) for tensor, copy, version in self.tensors if copy._version != version]:
            _write_elements(written)
        if not self.containers:
            return
        originals = {_identity(copy): value for value, copy in self.copies.values()}

        def restore(item: Any) -> Any:
            return originals.get(_identity(item), item)

        for container, copy, items, attributes in self.containers:
            if isinstance(copy, list):
                _write_list(container, items, copy, restore)
            elif isinstance(copy, MutableMapping):
                _write_mapping(container, items, copy, restore)
            _write_attributes(container, attributes, _attributes(copy), restore)

    def _cast_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == self.dtype or not tensor.is_floating_point():
            return tensor
        if not is_plain_eager() or _is_trained(tensor):
            return tensor.to(dtype=self.dtype)
        if torch.is_inference_mode_enabled():
            with torch._C._InferenceMode(False):  # or the copy would not count its writes
                copy = tensor.to(dtype=self.dtype)
        else:
            copy = tensor.to(dtype=self.dtype)
        self.tensors.append((tensor, copy, copy._version))
        return copy


def _identity(value: Any) -> Any:
    """`id(value)`, for which Dynamo would compile anew at each call. There, only tensors have an identity."""
    if not torch.compiler.is_dynamo_compiling():
        return id(value)
    return value if isinstance(value, Tensor) else None


def _items(container: Any) -> Any:
    if isinstance(container, MutableMapping):
        return dict(container.items())
    return list(container) if isinstance(container, list) else None


def _attributes(container: Any) -> dict[str, Any]:
    is_record = not isinstance(container, (Mapping, list, tuple))
    names = [field.name for field in dataclasses.fields(container)] if is_record else []
    if not torch.compiler.is_dynamo_compiling():
        names += getattr(container, "__dict__", ())
    return {name: getattr(container, name) for name in names if hasattr(container, name)}


def _write_list(original: list[Any], before: list[Any], after: list[Any], restore: Restore) -> None:
    kept = {index: item for index, (item, old, new) in enumerate(zip(original, before, after)) if is_same(old, new)}
    if len(kept) < max(len(before), len(after)):
        original[:] = [kept[index] if index in kept else restore(item) for index, item in enumerate(after)]


def _write_mapping(original: Any, before: dict[Any, Any], after: Any, restore: Restore) -> None:
    for key in before:
        if key not in after:
            original.pop(key, None)
    for key, item in after.items():
        # A mapping that makes its values anew at each read gives no sign of which were written.
        if key not in before or (not is_same(item, before[key]) and is_same(item, after[key])):
            original[key] = restore(item)
    kept = [key for key in before if key in after]
    if list(after)[: len(kept)] != kept:  # reordered, as a least-recently-used cache is
        for key in after:
            original[key] = original.pop(key)


def _write_attributes(original: Any, before: dict[str, Any], after: dict[str, Any], restore: Restore) -> None:
    for name in before:
        if name not in after and hasattr(original, name):
            object.__delattr__(original, name)
    for name, item in after.items():
        if name not in before or not is_same(item, before[name]):
            object.__setattr__(original, name, restore(item))


def _is_trained(tensor: Tensor) -> bool:
    """A leaf that needs a gradient, or a view of one. Autograd lets nothing be written into those."""
    return tensor.requires_grad and (tensor if tensor._base is None else tensor._base).is_leaf


def _write_elements(written: list[tuple[Tensor, Tensor]]) -> None:
    """The elements that were not written keep the precision that their copies lost."""
    written = [(tensor, copy) for tensor, copy in written if _fits(copy, tensor)]
    with torch.inference_mode():  # in which any tensor may be written
        # All are compared before any is written, since they may overlap.
        changes = [copy != tensor.to(copy.dtype) for tensor, copy in written]
    for (tensor, copy), is_changed in zip(written, changes):
        with torch.inference_mode():
            values = torch.where(is_changed, copy, tensor)
        if torch.is_grad_enabled() and copy.requires_grad and not tensor.is_inference():
            tensor.copy_(copy)  # for its graph
        with torch.inference_mode():
            tensor.copy_(values)


def _fits(copy: Tensor, tensor: Tensor) -> bool:
    """False if the copy was reshaped in place, or if the tensor lacks a place for each element."""
    if tensor.layout != torch.strided or tensor.is_nested or copy.shape != tensor.shape:
        return False
    return all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride()))
