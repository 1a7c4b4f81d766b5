"""Hears of each gradient as it arrives, and of the end of a backward pass."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._runtime.torch_private import after_outermost_backward


def watch_gradient(owner: object, parameter: Tensor, hook: Callable[[Tensor], None]) -> Callable[[], Any]:
    """Call `hook` after each gradient of `parameter`, even one that is frozen now, for as long as `owner` lives.

    `hook` must not keep `owner` alive. Returns a function that removes it.
    """
    was_trainable = parameter.requires_grad
    with torch.inference_mode(False):
        parameter.requires_grad_(True)
        handle = parameter.register_post_accumulate_grad_hook(hook)
        parameter.requires_grad_(was_trainable)
    return weakref.finalize(owner, handle.remove)


class EndOfBackward:
    """Calls a function once when a backward pass ends. Those that checkpointing runs inside it do not count."""

    def __init__(self) -> None:
        self._waiting: Callable[[], Any] | None = None

    @property
    def is_awaited(self) -> bool:
        """False also after a pass has failed, since autograd then drops the only strong reference."""
        return self._waiting is not None and self._waiting() is not None

    def call(self, function: Callable[[], None]) -> None:
        def end() -> None:
            self._waiting = None
            function()

        self._waiting = weakref.ref(end)
        after_outermost_backward(end)
