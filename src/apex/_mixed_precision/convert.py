"""Casts a module's tensors in place, for amp and `fp16_utils`."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast the module's own floating-point parameters, their gradients and its buffers; not its children's."""
    if isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"dtype is {dtype}, but it must be a floating-point dtype such as torch.float16.")
    for parameter in module.parameters(recurse=False):
        if parameter.is_floating_point() and parameter.dtype != dtype:
            grad, parameter.grad = parameter.grad, None
            parameter.data = parameter.data.to(dtype)
            if grad is not None:
                parameter.grad = grad.detach().to(dtype)
    for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        if buffer.is_floating_point():
            setattr(module, name, buffer.to(dtype))
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()


def convert_tree(network: nn.Module, dtype: torch.dtype, keep_batchnorm: bool) -> None:
    for module in network.modules():
        if not (keep_batchnorm and is_affine_batchnorm(module)):
            convert_module(module, dtype)
    for module in network.modules():
        if (after_cast := getattr(type(module), "_after_amp_cast", None)) is not None:
            after_cast(module)


def is_affine_batchnorm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and module.affine
