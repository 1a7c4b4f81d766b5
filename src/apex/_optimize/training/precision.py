"""Makes a model's weights bfloat16, and lets it take the inputs that it took before."""

import gc
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apex._runtime.nested import map_nested
from apex._runtime.torch_private.classes import convert_tensors
from apex._runtime.torch_private.modules import is_data_parallel


def weights_to_cast(model: nn.Module) -> list[Tensor]:
    """Raises if they cannot be cast."""
    named = dict(model.named_parameters())
    for name, p in named.items():
        if nn.parameter.is_lazy(p) or p.is_meta:
            raise ValueError(f'precision="bf16" needs the values of the weights, but {name} has none yet.')
        if p.dtype == torch.float64:
            raise ValueError(f'precision="bf16" keeps float32 masters, which cannot hold {name}, of torch.float64.')
    kept = {p for module in model.modules() if _has_statistics(module) for p in module.parameters(recurse=False)}
    weights: list[Tensor] = [p for p in named.values() if p.dtype in (torch.float32, torch.float16) and p not in kept]
    if weights and (wrapper := _reducer_of(weights)) is not None:
        raise ValueError(
            f'precision="bf16" cannot change the weights inside a {type(wrapper).__name__}, which would stop reducing '
            "their gradients. Call apex.optimize before wrapping the model."
        )
    return weights


def cast(model: nn.Module, weights: list[Tensor], optimized: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """Returns the float32 values of the `optimized` ones, but for frozen ones that lose nothing."""
    exact = {
        p: p.detach().float()
        for p in weights
        if p in optimized and (p.requires_grad or not p.equal(p.bfloat16().to(p.dtype)))
    }
    chosen = {id(tensor): tensor.dtype for p in weights for tensor in (p, p.grad) if tensor is not None}
    convert_tensors(model, lambda t: t.bfloat16() if chosen.pop(id(t), None) == t.dtype else t)
    return exact


def needs_autocast(model: nn.Module) -> bool:
    """Whether float32 tensors may meet its weights. A model that tells its `dtype` makes its own tensors in that."""
    if not isinstance(getattr(model, "dtype", None), torch.dtype):
        return True
    modules = [module for module in model.modules() if not _has_statistics(module)]
    held = [value for module in modules for value in (*module.buffers(recurse=False), *vars(module).values())]
    tables = [value for value in held if isinstance(value, Tensor) and value.dim()]
    return any(table.dtype == torch.float32 for table in tables)


def entrances(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that its user calls: the model, or the parts of a mere container."""
    if type(model).forward is not nn.Module.forward:
        yield model
    else:
        for child in model.children():
            yield from entrances(child)


def call_in_bfloat16(forward: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, autocasts: bool) -> Any:
    """Unless the module has been cast to another dtype since."""
    for weight in module.parameters():
        if weight.dtype == torch.bfloat16:
            args, kwargs = map_nested(_rounded, (args, kwargs))
            if autocasts:
                with torch.autocast(weight.device.type, torch.bfloat16):
                    return forward(module, args, kwargs)
            break
    return forward(module, args, kwargs)


def _reducer_of(weights: list[Tensor]) -> nn.Module | None:
    """It may wrap a parent of the model, as under Lightning, and nothing leads from a weight to it."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    gc.collect()
    modules = [found for found in gc.get_objects() if issubclass(type(found), nn.Module)]
    wrappers = [m for m in modules if is_data_parallel(m) and not isinstance(m, nn.DataParallel)]
    return next((wrapper for wrapper in wrappers if not set(weights).isdisjoint(wrapper.parameters())), None)


def _rounded(value: Any) -> Any:
    return value.bfloat16() if isinstance(value, Tensor) and value.is_floating_point() else value


def _has_statistics(module: nn.Module) -> bool:
    """Batch norm's weights must have the dtype of its running statistics."""
    return "running_mean" in dict(module.named_buffers(recurse=False))
