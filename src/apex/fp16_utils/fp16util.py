"""Converting models to 16 bits, and keeping master weights by hand."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_ as clip_grad_norm

from apex._distributed.flat import flat_views
from apex._mixed_precision import gradients
from apex._mixed_precision.convert import convert_module, convert_tree, is_affine_batchnorm
from apex._mixed_precision.masters import widened, widened_flat
from apex._ops import scaling
from apex._runtime.nested import map_nested

__all__ = [
    "BN_convert_float",
    "FP16Model",
    "clip_grad_norm",
    "convert_module",
    "convert_network",
    "master_params_to_model_params",
    "model_grads_to_master_grads",
    "network_to_half",
    "prep_param_lists",
    "to_python_float",
    "tofp16",
]


class tofp16(nn.Module):
    """Casts floating-point input to float16."""

    def forward(self, input: Tensor) -> Tensor:
        return _half(input)


class FP16Model(nn.Module):
    """Holds `convert_network(network, torch.float16)`, and casts its floating-point inputs. Outputs stay float16."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        inputs, keywords = map_nested(_half, (inputs, keywords))
        return self.network(*inputs, **keywords)


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast every module in place, except affine batch norms."""
    convert_tree(network, dtype, keep_batchnorm=True)
    return network


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Cast every affine batch norm in the tree to float32, in place."""
    for norm in filter(is_affine_batchnorm, module.modules()):
        norm.float()
    return module


def network_to_half(network: nn.Module) -> nn.Sequential:
    """Cast everything to float16 and affine batch norms back, and put `tofp16` in front."""
    return nn.Sequential(tofp16(), BN_convert_float(network.half()))


def prep_param_lists(model: nn.Module, flat_master: bool = False) -> tuple[list[Any], list[Tensor]]:
    """The parameters that require a gradient, and float32 copies of them: with `flat_master`, in one vector."""
    trainable = [p for p in model.parameters() if p.requires_grad]
    if not flat_master:
        return trainable, [widened(p).requires_grad_() for p in trainable]
    flat = nn.Parameter(widened_flat(trainable))
    flat.grad = torch.zeros_like(flat)
    return trainable, [flat]


def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Copy gradients, without unscaling them. A missing one becomes None, or zeros in a flat master."""
    if flat_master:
        flat = master_params[0]
        flat_views(flat, model_params)  # checks the size
        flat.grad = torch.empty_like(flat) if flat.grad is None else flat.grad
        gradients.flatten_into(flat.grad, model_params)
        return
    model_params, master_params = list(model_params), list(master_params)
    if len(model_params) != len(master_params):
        raise ValueError(
            f"there are {len(model_params)} model parameters for {len(master_params)} masters. "
            "A flat master needs flat_master=True."
        )
    sources, targets = [], []
    for p, master in zip(model_params, master_params):
        grad = p.grad
        if grad is None or not gradients.is_ordinary(grad):
            master.grad = None if grad is None else grad.detach().to(master.dtype, copy=True)
            continue
        if master.grad is None or not gradients.is_ordinary(master.grad):
            master.grad = torch.empty_like(master)
        sources.append(grad)
        targets.append(master.grad)
    scaling.copy(sources, targets)


def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Round the masters into the model."""
    model_params = list(model_params)
    scaling.copy(flat_views(master_params[0], model_params) if flat_master else list(master_params), model_params)


def to_python_float(t: Any) -> Any:
    """`t.item()`, or `t[0]` for an object without that method."""
    return t.item() if hasattr(t, "item") else t[0]


def _half(value: Any) -> Any:
    return value.half() if isinstance(value, Tensor) and value.is_floating_point() else value
