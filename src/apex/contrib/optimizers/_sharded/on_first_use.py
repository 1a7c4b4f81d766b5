"""Lands each all-gather when one of its weights is first used, so that the rest overlap the forward pass.

While any is under way, a forward pre-hook sees every module and a `TorchFunctionMode` every other use of the weights'
memory. Both go away afterwards. No parameter, module or class is changed. On a GPU, a gather is watched until the copy
into the model has run, since its weights may be used on several streams.
"""

import bisect
import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from apex._distributed.streams import current_stream
from apex._runtime import gate
from apex._runtime.torch_private import function_modes, is_in_backward, runs_outside_python, without_function_modes
from apex._runtime.upload import is_capturing
from apex.contrib.optimizers._sharded.gathering import ParameterBucket

_ATTRIBUTES = ("grad", "requires_grad", "shape", "dtype", "device", "is_cuda", "ndim")
_READS_NO_VALUES = {*(getattr(Tensor, name) for name in _ATTRIBUTES), Tensor.numel, Tensor.size, Tensor.dim}


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        self.spans: list[tuple[int, int, ParameterBucket]] = []  # the awaited weights' addresses, in order
        self.copies: dict[ParameterBucket, Any] = {}  # an event for each that has landed, as far as the host goes
        self.exempt: list[Tensor] = []
        self.lock = threading.RLock()
        self.hook: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.spans:
            if torch.compiler.is_compiling():
                _land_all()
            elif getattr(func, "__self__", func) not in _READS_NO_VALUES:
                _land_under((args, kwargs))
        return func(*args, **(kwargs or {}))


_watch = _Watch()


def land_on_first_use(gathers: Sequence[ParameterBucket]) -> None:
    """Where uses could not be seen, or a mode that ends would take ours with it, they land now."""
    modes = function_modes()
    if is_in_backward() or modes not in ([], [_watch]):
        land(gathers)
        return
    with _watch.lock, without_function_modes():
        spans = [(*_span_of(p), gather) for gather in gathers for p in gather.params if p.numel()]
        _watch.spans = sorted(_watch.spans + spans, key=lambda span: span[0])
        _watch.hook = _watch.hook or nn.modules.module.register_module_forward_pre_hook(_before_forward)
    if not modes:
        _watch.__enter__()


def land(gathers: Iterable[ParameterBucket]) -> None:
    """Give the current stream the new weights. Other streams must wait for it, as after any other write."""
    with _watch.lock, without_function_modes():
        for gather in gathers:
            gather.land()
            if (copied := _watch.copies.pop(gather, None)) is not None and not is_capturing(gather.bucket.device):
                copied.wait(current_stream(gather.bucket.device))
        _drop_spans()
    _leave_if_idle()


def _land_for_use(gathers: Iterable[ParameterBucket]) -> None:
    """The user knows nothing of this write, and cannot have other streams wait for it."""
    with _watch.lock, without_function_modes():
        for gather in gathers:
            device = gather.bucket.device
            if device.type != "cuda" or is_capturing(device):
                land([gather])
            elif gather in _watch.copies:
                _watch.copies[gather].wait(current_stream(device))
            else:
                gather.land()
                _watch.copies[gather] = current_stream(device).record_event()


def _drop_finished_copies() -> None:
    with _watch.lock, without_function_modes():
        if finished := list(itertools.takewhile(_is_copied, _watch.copies)):
            land(finished)


def _is_copied(gather: ParameterBucket) -> bool:
    return is_capturing(gather.bucket.device) or _watch.copies[gather].query()  # a capture first waits for the GPU


def _drop_spans() -> None:
    _watch.spans = [span for span in _watch.spans if span[2].params_bucket is not None or span[2] in _watch.copies]


@contextlib.contextmanager
def without_waiting(param: Tensor) -> Iterator[None]:
    """A block in which touching `param` does not wait for its new values."""
    _watch.exempt.append(param)
    try:
        yield
    finally:
        _watch.exempt.pop()


def _before_forward(module: nn.Module, _: Any) -> None:
    if torch.compiler.is_compiling() or runs_outside_python(module):
        _land_all()
    elif _watch.spans:
        with without_function_modes():
            _land_under(list(module.parameters(recurse=False)))
        _drop_finished_copies()
    _leave_if_idle()


@gate.never_compiled
def _land_all() -> None:
    land([gather for *_, gather in _watch.spans])


def _leave_if_idle() -> None:
    """The mode can go only while it is on top of the stack, which it is not during its own calls."""
    if not torch.compiler.is_compiling() and not _watch.spans and function_modes()[-1:] == [_watch]:
        _watch.__exit__(None, None, None)
        _watch.hook = _watch.hook and _watch.hook.remove()


def _land_under(value: Any) -> None:
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            _land_under(item)
    elif isinstance(value, Tensor) and not any(value is exempt for exempt in _watch.exempt):
        try:
            start, end = _span_of(value)
        except RuntimeError:  # it has no memory of its own, and may wrap anything
            _land_all()
            return
        spans = _watch.spans
        first = max(bisect.bisect_right(spans, start, key=lambda span: span[0]) - 1, 0)
        last = bisect.bisect_left(spans, end, first, key=lambda span: span[0])
        if touched := [gather for _, span_end, gather in spans[first:last] if span_end > start]:
            _land_for_use(touched)


def _span_of(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return start, start + (last + 1) * tensor.itemsize
