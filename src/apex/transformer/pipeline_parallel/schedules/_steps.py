"""One microbatch's forward or backward on one stage."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from apex._runtime.precision import HALF_DTYPES
from apex.transformer import parallel_state
from apex.transformer.pipeline_parallel.p2p_communication import FutureTensor
from apex.transformer.pipeline_parallel.utils import unwrap_model

ForwardStep = Callable[..., tuple[Any, Any]]


def as_tensors(value: Any) -> list[Any]:
    """A new list of one or several tensors, each of which has arrived."""
    items = value if isinstance(value, (list, tuple)) else [value]
    return [item.get() if isinstance(item, FutureTensor) else item for item in items]


def is_encoder_and_decoder(model_type: Any) -> bool:
    return getattr(model_type, "name", None) == "encoder_and_decoder"  # by name, for Megatron's own enum


def carries_encoder_output(model_type: Any, stage: int) -> bool:
    """Whether `stage` is one of several that a model's decoder runs on."""
    is_split = is_encoder_and_decoder(model_type) and parallel_state.get_pipeline_model_parallel_world_size() > 1
    return is_split and parallel_state.is_pipeline_stage_after_split(stage)


def with_encoder_output(outputs: list[Any], inputs: list[Any], model_type: Any) -> list[Any]:
    """A decoder stage passes the encoder's output along, unless the model has done so itself."""
    if len(outputs) == 1 and carries_encoder_output(model_type, parallel_state.get_pipeline_model_parallel_rank()):
        return [*outputs, inputs[-1]]
    return outputs


def run_forward(
    function: ForwardStep,
    batch: Any,
    model: nn.Module,
    inputs: list[Any],
    reports: list[Any] | None,
    autocast: torch.dtype | None,
    checkpoints: bool | None,
) -> Any:
    """The stage's output. On the last stage, which is given `reports` to append to, the loss."""
    unwrap_model(model).set_input_tensor(list(inputs))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.autocast(device, autocast) if autocast in HALF_DTYPES else contextlib.nullcontext():
        output, loss_func = function(batch, model) if checkpoints is None else function(batch, model, checkpoints)
        if reports is None:
            return output
        loss, report = loss_func(output)
        reports.append(report)
        return loss


def run_backward(
    inputs: Sequence[Tensor | None], outputs: Sequence[Tensor], grads: Sequence[Tensor | None], grad_scaler: Any
) -> list[Tensor | None]:
    """The gradients of `inputs`. If the first of `grads` is None, the first output is the loss."""
    for tensor in inputs:
        if tensor is not None and tensor.requires_grad:
            tensor.retain_grad()
    if grads[0] is None:
        (outputs[0] if grad_scaler is None else grad_scaler.scale(outputs[0])).backward()
    elif pairs := [(y, dy) for y, dy in zip(outputs, grads) if y.requires_grad and dy is not None]:
        torch.autograd.backward([y for y, _ in pairs], [dy.detach().to(y.device) for y, dy in pairs])
    # The previous stage waits for a gradient even where this one has not used the input.
    return [None if x is None else torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]
