"""Building a rank's part of a model, and single steps for callers who write their own schedule."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from apex.normalization import FusedLayerNorm
from apex.transformer import parallel_state
from apex.transformer._checks import positive
from apex.transformer._device import current_device
from apex.transformer.enums import ModelType
from apex.transformer.pipeline_parallel.schedules import _steps
from apex.transformer.pipeline_parallel.utils import get_model_type, get_num_microbatches, listify_model
from apex.transformer.tensor_parallel.layers import set_defaults_if_not_set_tensor_model_parallel_attributes


def build_model(
    model_provider_func: Callable[..., Any],
    wrap_with_ddp: bool = True,
    virtual_pipeline_model_parallel_size: int | None = None,
    model_type: ModelType = ModelType.encoder_or_decoder,
    *args: Any,
    **kwargs: Any,
) -> list[nn.Module]:
    """This rank's modules on the device: one for each chunk if the pipeline is interleaved, and otherwise one.

    The provider gets the further arguments, `pre_process` and `post_process`, and for an `encoder_and_decoder` model
    `add_encoder` and `add_decoder`.
    """
    chunks, modules = virtual_pipeline_model_parallel_size, []
    if chunks is not None and parallel_state.get_pipeline_model_parallel_world_size() > 1:
        if _steps.is_encoder_and_decoder(model_type):
            raise RuntimeError("an encoder_and_decoder model cannot be interleaved.")
        use_chunks(chunks)
        for chunk in range(chunks):
            parallel_state.set_virtual_pipeline_model_parallel_rank(chunk)
            modules.append(model_provider_func(*args, **kwargs | _roles(model_type, ignore_virtual=False)))
    else:
        modules.append(model_provider_func(*args, **kwargs | _roles(model_type, ignore_virtual=True)))
        modules[0].model_type = model_type
    for module in modules:
        for parameter in module.to(current_device()).parameters():
            set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    return [_replicated(module) for module in modules] if wrap_with_ddp else modules


def use_chunks(count: int) -> None:
    """Make sure that `parallel_state`, which tells a chunk whether it is the first or the last, knows of `count`."""
    known = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    if known not in (None, positive("the number of chunks", count)):
        raise RuntimeError(f"there are {count} chunks, but the virtual pipeline size of parallel_state is {known}.")
    parallel_state.set_virtual_pipeline_model_parallel_world_size(count)


def _roles(model_type: ModelType, ignore_virtual: bool) -> dict[str, bool]:
    roles = {
        "pre_process": parallel_state.is_pipeline_first_stage(ignore_virtual),
        "post_process": parallel_state.is_pipeline_last_stage(ignore_virtual),
    }
    if not _steps.is_encoder_and_decoder(model_type):
        return roles
    if parallel_state.get_pipeline_model_parallel_world_size() > 1:
        split = parallel_state.get_pipeline_model_parallel_split_rank()
        if split is None:
            raise RuntimeError("an encoder_and_decoder model on several stages needs a split rank in parallel_state.")
        roles["pre_process"] |= parallel_state.get_pipeline_model_parallel_rank() == split
        roles["post_process"] |= parallel_state.is_pipeline_stage_at_split()
    roles["add_encoder"] = parallel_state.is_pipeline_stage_before_split()
    roles["add_decoder"] = parallel_state.is_pipeline_stage_after_split()
    return roles


def _replicated(module: nn.Module) -> nn.Module:
    if not any(parameter.requires_grad for parameter in module.parameters()):
        return module  # DDP would raise on this stage alone, and leave the others waiting
    device, group = current_device(), parallel_state.get_data_parallel_group()
    return DistributedDataParallel(module, [device.index] if device.type == "cuda" else None, process_group=group)


def _calc_number_of_params(model: list[nn.Module]) -> int:
    """The number of elements in the parameters of each module, added up."""
    return sum(parameter.numel() for module in listify_model(model) for parameter in module.parameters())


def _get_params_for_weight_decay_optimization(
    model: Any, *, no_weight_decay_modules: tuple[type, ...] = (FusedLayerNorm,)
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Two optimizer groups. The second has no weight decay, and holds biases and the parameters of those modules."""
    is_exempt: dict[nn.Parameter, bool] = {}
    for module in nn.ModuleList(listify_model(model)).modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_exempt.setdefault(parameter, name == "bias" or isinstance(module, tuple(no_weight_decay_modules)))
    return (
        {"params": [parameter for parameter, exempt in is_exempt.items() if not exempt]},
        {"params": [parameter for parameter, exempt in is_exempt.items() if exempt], "weight_decay": 0.0},
    )


def free_output_tensor(output_tensors: Any, deallocate_pipeline_outputs: bool = False) -> None:
    """Has no effect: an output lives until its backward."""


def forward_step(
    forward_step_func: _steps.ForwardStep,
    batch: Any,
    model: nn.Module,
    input_tensor: Any,
    losses_reduced: list[Any],
    dtype: torch.dtype | None,
    disable_autocast: bool = False,
    checkpoint_activations_micro_batch: bool | None = None,
) -> Any:
    """The stage's output, in a list if `input_tensor` is one.

    The last stage appends its report to `losses_reduced`, and returns the loss over the number of microbatches.
    """
    inputs, is_last = _steps.as_tensors(input_tensor), parallel_state.is_pipeline_last_stage()
    options = (losses_reduced if is_last else None, None if disable_autocast else dtype)
    output = _steps.run_forward(forward_step_func, batch, model, inputs, *options, checkpoint_activations_micro_batch)
    if is_last:
        output = output / get_num_microbatches()
    if not isinstance(input_tensor, list):
        return output
    outputs = _steps.as_tensors(output)
    return outputs if is_last else _steps.with_encoder_output(outputs, inputs, get_model_type(model))


def backward_step(
    input_tensor: Any,
    output_tensor: Any,
    output_tensor_grad: Any,
    model_type: ModelType,
    *,
    grad_scaler: Any = None,
    deallocate_pipeline_outputs: bool = False,
) -> Any:
    """The gradient of `input_tensor`, in a list if that is one. An output without a gradient is the loss."""
    inputs, outputs, grads = map(_steps.as_tensors, (input_tensor, output_tensor, output_tensor_grad))
    if len(grads) > 1:
        outputs = _steps.with_encoder_output(outputs, inputs, model_type)
    results = _steps.run_backward(inputs, outputs, grads, grad_scaler)
    return results if isinstance(input_tensor, list) else results[0]
