"""The names of the functions that O1 casts.

The casting is done below Python's names, so the lists as they come are a description. A name that is added to one
before `initialize` is cast as that list says. Removing a name has no effect.
"""

from apex.amp.lists import functional_overrides, tensor_overrides, torch_overrides

__all__ = ["functional_overrides", "tensor_overrides", "torch_overrides"]
