"""Keeps backward on its caller's thread.

Autograd gives each GPU a thread. With one GPU that gains nothing, and costs an eighth of a step that the host limits.
"""

import contextlib
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd import is_multithreading_enabled, set_multithreading_enabled

from apex._runtime.torch_private import gpus_in_use, is_in_backward

_leases: "weakref.WeakValueDictionary[int, _Lease]" = weakref.WeakValueDictionary()  # by thread
_switched_off: set[int] = set()  # the threads whose setting is our doing


def backward_on_this_thread() -> contextlib.AbstractContextManager[None]:
    if torch.compiler.is_compiling() or gpus_in_use() != 1:
        return contextlib.nullcontext()
    return set_multithreading_enabled(False)


def keep_backward_here(result: Any) -> None:
    """For as long as the graph of a tensor, or of a tuple's first, lives. No context can surround its `backward`."""
    tensor, thread = result[0] if type(result) is tuple and result else result, threading.get_ident()
    node: Any = tensor.grad_fn if isinstance(tensor, Tensor) else None
    _give_back(thread)
    if node is not None:
        node.metadata["apex"] = _leases.get(thread) or _leases.setdefault(thread, _Lease(thread))


class _Lease:
    """On one thread's setting. The graphs that are made there share it."""

    def __init__(self, thread: int) -> None:
        if is_multithreading_enabled() and gpus_in_use() == 1 and _would_last(thread):
            set_multithreading_enabled(False)
            _switched_off.add(thread)
            weakref.finalize(self, _give_back, thread).atexit = False


def _give_back(thread: int) -> None:
    """Once the lease has ended. Where it cannot, the model's next call does."""
    if thread in _switched_off and thread not in _leases and _would_last(thread):
        set_multithreading_enabled(True)
        _switched_off.discard(thread)


def _would_last(thread: int) -> bool:
    """Inference mode and a backward pass put the setting back when they end."""
    return threading.get_ident() == thread and not (torch.is_inference_mode_enabled() or is_in_backward())
