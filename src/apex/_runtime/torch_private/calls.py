"""How `nn.Module` calls `forward` and finds attributes, and tensors without memory. For `apex.optimize`'s tracer."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules import module as _modules

# The attributes that calling a module reads.
CALL_ATTRIBUTES = ("forward", "__call__", "_call_impl", "_compiled_call_impl")


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Every table of hooks that calling `module` would run, the global ones included."""
    return [
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
        _modules._global_forward_pre_hooks,
        _modules._global_forward_hooks,
        _modules._global_backward_pre_hooks,
        _modules._global_backward_hooks,
    ]


def tensor_tables(module: nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers]


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def is_inside_compiled_checkpoint() -> bool:
    """While the compiler traces operators. Releases differ in how they mark it."""
    from torch.fx.traceback import get_current_meta
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    has_mode = any(type(mode).__module__ == "torch.utils.checkpoint" for mode in _get_current_dispatch_mode_stack())
    return has_mode or "recompute" in get_current_meta()


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """A context in which tensors have a shape, a dtype and a device and obey autocast, but have no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    class OnRealDevices(FakeTensorMode):
        # Else a CUDA build without a GPU gets a device guard that dies with this thread, and crashes at its next use.
        avoid_device_init = False

    # It logs each error that it raises, and here errors are answers.
    log, thread = logging.getLogger(FakeTensorMode.__module__), threading.get_ident()
    log.addFilter(is_anothers := lambda record: record.thread != thread)
    try:
        with OnRealDevices():
            yield
    finally:
        log.removeFilter(is_anothers)
