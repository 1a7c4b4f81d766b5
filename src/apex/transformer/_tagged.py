"""Keeps the tags on a module's parameters, which say how each is sharded and whose gradients must be summed."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

Tags = dict[str, dict[str, int]]  # for each parameter's name, its attributes that are flags or numbers


class TaggedModule(nn.Module):
    """PyTorch drops a parameter's attributes in `deepcopy`, `to_empty` and `load_state_dict(assign=True)`.

    Without them a shard would pass for a duplicate, and a partial gradient for a whole one.
    """

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_tags": _tags_of(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tags = state.pop("_tags", {})
        super().__setstate__(state)
        _put_back(self, tags)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        with _keeping_tags(self):
            return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with _keeping_tags(self):
            super()._load_from_state_dict(*args, **kwargs)


def _tags_of(module: nn.Module) -> Tags:
    return {
        name: {key: value for key, value in vars(parameter).items() if isinstance(value, int)}
        for name, parameter in module.named_parameters(recurse=False)
    }


def _put_back(module: nn.Module, tags: Tags) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        vars(parameter).update(tags.get(name, {}))


@contextlib.contextmanager
def _keeping_tags(module: nn.Module) -> Iterator[None]:
    tags = _tags_of(module)
    try:
        yield
    finally:
        _put_back(module, tags)
