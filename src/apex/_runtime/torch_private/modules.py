"""The private attributes of `nn.Module` and its wrappers that pruning and the recurrent layers rely on."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from apex._runtime.torch_private.lookup import note_gone


def weight_of(module: nn.Module, name: str) -> Any:
    """`getattr`, without its slow way round through `nn.Module.__getattr__` for parameters."""
    try:
        own = module._parameters
    except AttributeError:
        note_gone("torch.nn.Module._parameters")
        own = {}
    return own[name] if name in own else getattr(module, name)


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Those that run after the forward."""
    return list(module._forward_hooks.values())


def backward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def runs_as(module: nn.Module, kind: type) -> bool:
    """Whether `module` is a `kind` whose computation nobody has overridden. Hooks are not considered."""
    names = ("__call__", "forward", "_conv_forward", "_sa_block", "_mha_block", "_ff_block", "_normalise")
    return isinstance(module, kind) and all(
        name not in vars(module) and getattr(type(module), name, None) is getattr(kind, name, None) for name in names
    )


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of data parallelism and of `torch.compile`."""
    children = dict(model.named_children())
    if list(children) == ["_orig_mod"] or (list(children) == ["module"] and is_data_parallel(model)):
        return unwrapped(*children.values())
    return model


def is_data_parallel(model: nn.Module) -> bool:
    """By name, since apex and other libraries have classes of their own."""
    return any(kind.__name__ in ("DataParallel", "DistributedDataParallel") for kind in type(model).__mro__)


def hide_from_ddp(model: Any, names: Iterable[str]) -> None:
    """Keep DistributedDataParallel from broadcasting these buffers, whether it wraps `model` already or later."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model.parameters_to_ignore.update(name.removeprefix("module.") for name in names)
    else:
        model._ddp_params_and_buffers_to_ignore = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
