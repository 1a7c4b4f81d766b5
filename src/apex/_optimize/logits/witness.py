"""Tells whether the tensors behind lazy logits are still what they were."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from apex._runtime.precision import autocast_off, compute_dtype
from apex._runtime.torch_private import version_of
from apex._runtime.upload import is_capturing

SAMPLED = 128  # features of each row. Reading all of a large head would take a noticeable part of a step


class Witness:
    """Optimizers and writes through `.data` may leave a tensor's version as it is, so this keeps a sum of each row."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.facts, self.is_captured = tensor, _facts(tensor), is_capturing(tensor.device)
        self.sums = None if self.is_captured else _sums(tensor)


def check_memory(witnesses: Sequence[Witness]) -> None:
    """Raises unless it is safe to read the tensors."""
    for witness in witnesses:
        tensor = witness.tensor
        if not tensor.untyped_storage().nbytes():
            raise _gone("the head's weight has been freed, as FSDP does", "inside the model's forward")
        if _facts(tensor) != witness.facts:
            raise _changed()
        if witness.is_captured and not is_capturing(tensor.device):
            raise _gone("they belong to a CUDA graph", "during its capture")


def begin_check(witnesses: Sequence[Witness]) -> Callable[[], None]:
    """Checks the memory now. The result checks the values, and so waits for the work that is queued by now."""
    check_memory(witnesses)
    some = witnesses[0].tensor
    if is_capturing(some.device):
        return lambda: None
    now, then = torch.cat([_sums(w.tensor) for w in witnesses]), torch.cat([w.sums for w in witnesses])  # type: ignore[misc]
    differs = (now != then).any().to("cpu", non_blocking=some.is_cuda)
    copied = torch.cuda.current_stream(some.device).record_event() if some.is_cuda else None

    def finish() -> None:
        if copied is not None:
            copied.synchronize()
        if differs:
            raise _changed()

    return finish


def _facts(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, None if tensor.is_inference() else version_of(tensor)


def _sums(tensor: Tensor) -> Tensor:
    """As bits, since a NaN differs from itself."""
    tensor, wide = tensor.detach(), compute_dtype(tensor)
    with autocast_off(tensor):
        rows = tensor.reshape(-1, 1) if tensor.numel() == tensor.shape[-1] else tensor[..., :SAMPLED]
        return rows.sum(-1, dtype=wide).reshape(-1).view(torch.int32)


def _changed() -> RuntimeError:
    cause = "the head's weights or its input have changed since the forward pass, as in optimizer.step()"
    return _gone(cause, "before that")


def _gone(cause: str, when: str) -> RuntimeError:
    return RuntimeError(
        f"These logits can no longer be computed: {cause}. apex.optimize computes logits only when they are first "
        f'read. Read or clone() them {when}, or pass skip=("head",) to apex.optimize.'
    )
