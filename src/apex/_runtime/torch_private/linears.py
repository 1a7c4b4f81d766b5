"""Whether a module's linear children may be read instead of called, which takes the insides of `nn.Module`."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from apex._runtime.torch_private.calls import hook_tables


def plain_linears(parent: nn.Module, names: Iterable[str]) -> list[Any] | None:
    """The weight and bias of each child in turn, or None if calling any would do more than `F.linear` on those.

    It is asked at every call, since hooks and adapters come and go, so it avoids `nn.Module.__getattr__`.
    """
    found = []
    for name in names:
        child = parent._modules.get(name)
        if type(child) is not nn.Linear or "forward" in child.__dict__ or any(hook_tables(child)):
            return None
        # FSDP and DataParallel put plain attributes in the place of parameters.
        parameters = child._parameters
        weight = parameters["weight"] if "weight" in parameters else child.weight  # noqa: SIM401
        if type(weight) not in (nn.Parameter, Tensor):  # quantised or sharded
            return None
        found += [weight, parameters["bias"] if "bias" in parameters else child.bias]  # noqa: SIM401
    return found
