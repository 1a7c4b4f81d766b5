"""Sends and receives between neighbouring stages, for callers who write their own schedule.

"Forward" is towards the next stage. Received tensors are new, have `dtype` (by default float32) and require grad. With
`async_comm` they come as `FutureTensor`s. With `overlap_p2p_comm` the result ends with a list of handles to wait on.
The functions without a `recv_prev` or `recv_next` flag do nothing past the ends of the model; the others wrap around.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex.transformer.parallel_state import is_pipeline_first_stage, is_pipeline_last_stage
from apex.transformer.pipeline_parallel._neighbours import Shape, start_exchange

# NVIDIA Apex's keywords that have no effect here.
HINTS = {"sequence_parallel_enabled", "sync_batch_comm", "batch_p2p_comm", "timers"}


class FutureTensor:
    """A tensor that may still be arriving."""

    def __init__(self, tensor: Tensor, waitfunc: Callable[[], Any] | None) -> None:
        self.tensor, self.waitfunc = tensor, waitfunc

    def get(self) -> Tensor:
        """The tensor, once it has arrived."""
        if self.waitfunc is not None:
            self.waitfunc()
            self.waitfunc = None
        return self.tensor


def recv_forward(
    tensor_shape: Shape,
    override_scatter_gather_tensors_in_pipeline: bool = False,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    **hints: Any,
) -> Any:
    """The previous stage's activation, or None on the first stage."""
    return _exchange(None, None, not is_pipeline_first_stage(), False, tensor_shape, dtype, async_comm, hints)[0]


def recv_backward(
    tensor_shape: Shape | None = None,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    **hints: Any,
) -> Any:
    """The next stage's gradient, or None on the last stage."""
    return _exchange(None, None, False, not is_pipeline_last_stage(), tensor_shape, dtype, async_comm, hints)[1]


def send_forward(
    output_tensor: Tensor | None,
    override_scatter_gather_tensors_in_pipeline: bool = False,
    tensor_shape: Shape | None = None,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    **hints: Any,
) -> None:
    """Send an activation to the next stage, if there is one."""
    if not is_pipeline_last_stage():
        _exchange(output_tensor, None, False, False, tensor_shape, dtype, async_comm, hints)


def send_backward(
    input_tensor_grad: Tensor | None,
    tensor_shape: Shape,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    **hints: Any,
) -> None:
    """Send a gradient to the previous stage, if there is one."""
    if not is_pipeline_first_stage():
        _exchange(None, input_tensor_grad, False, False, tensor_shape, dtype, async_comm, hints)


def send_forward_recv_backward(
    output_tensor: Tensor | None,
    tensor_shape: Shape,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    **hints: Any,
) -> Any:
    """`send_forward` and `recv_backward` in one batch."""
    if is_pipeline_last_stage():
        return None
    return _exchange(output_tensor, None, False, True, tensor_shape, dtype, async_comm, hints)[1]


def send_backward_recv_forward(
    input_tensor_grad: Tensor | None,
    tensor_shape: Shape,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    **hints: Any,
) -> Any:
    """`send_backward` and `recv_forward` in one batch."""
    if is_pipeline_first_stage():
        return None
    return _exchange(None, input_tensor_grad, True, False, tensor_shape, dtype, async_comm, hints)[0]


def send_forward_recv_forward(
    output_tensor: Tensor | None,
    recv_prev: bool,
    tensor_shape: Shape,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    overlap_p2p_comm: bool = False,
    **hints: Any,
) -> Any:
    """Send an activation to the next rank and, if `recv_prev`, return the previous one's."""
    options = (tensor_shape, dtype, async_comm, hints, overlap_p2p_comm)
    activation, _, handles = _exchange(output_tensor, None, recv_prev, False, *options)
    return (activation, handles) if overlap_p2p_comm else activation


def send_backward_recv_backward(
    input_tensor_grad: Tensor | None,
    recv_next: bool,
    tensor_shape: Shape,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    overlap_p2p_comm: bool = False,
    **hints: Any,
) -> Any:
    """Send a gradient to the previous rank and, if `recv_next`, return the next one's."""
    options = (tensor_shape, dtype, async_comm, hints, overlap_p2p_comm)
    _, gradient, handles = _exchange(None, input_tensor_grad, False, recv_next, *options)
    return (gradient, handles) if overlap_p2p_comm else gradient


def send_forward_backward_recv_forward_backward(
    output_tensor: Tensor | None,
    input_tensor_grad: Tensor | None,
    recv_prev: bool,
    recv_next: bool,
    tensor_shape: Shape,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    overlap_p2p_comm: bool = False,
    **hints: Any,
) -> Any:
    """The two functions above in one batch. Returns (activation, gradient)."""
    options = (tensor_shape, dtype, async_comm, hints, overlap_p2p_comm)
    result = _exchange(output_tensor, input_tensor_grad, recv_prev, recv_next, *options)
    return result if overlap_p2p_comm else result[:2]


def _exchange(
    activation: Tensor | None,
    gradient: Tensor | None,
    recv_prev: bool,
    recv_next: bool,
    shape: Any,
    dtype: torch.dtype | None,
    as_futures: bool,
    hints: dict[str, Any],
    overlap: bool = False,
) -> tuple[Any, Any, Any]:
    if unknown := hints.keys() - HINTS:
        raise TypeError(f"unexpected keyword arguments: {', '.join(sorted(unknown))}.")
    receives = recv_prev or recv_next
    if receives and shape is None:
        raise RuntimeError("tensor_shape is None, but is needed to receive a tensor.")
    if activation is None and gradient is None and not receives:
        return None, None, None
    sends = [[] if tensor is None else [tensor] for tensor in (activation, gradient)]
    shapes = [[shape] if flag else [] for flag in (recv_prev, recv_next)]
    transfer, activations, gradients = start_exchange(sends[0], sends[1], shapes[0], shapes[1], dtype)
    if not (overlap or (as_futures and receives)):  # nobody else could wait for it
        transfer.wait()

    def received(tensors: list[Tensor]) -> Any:
        return None if not tensors else FutureTensor(tensors[0], transfer.wait) if as_futures else tensors[0]

    return received(activations), received(gradients), [transfer]
