"""Prepares a model and its process groups for `SyncBatchNorm`."""

import warnings
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from apex._distributed.collectives import has_process_group, new_group
from apex.parallel.optimized_sync_batchnorm import SyncBatchNorm

_TENSORS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def convert_syncbn_model(module: nn.Module, process_group: Any = None, channel_last: bool = False) -> nn.Module:
    """Replace every batch norm in `module` by a `SyncBatchNorm`. Returns `module`, unless it is itself a batch norm.

    The new layers hold the same parameter and buffer objects, so an optimizer that was made before still trains them.
    """
    # All are made before any is put in, so that an error leaves the model as it was.
    new: dict[Any, Any] = {
        layer: _synchronised(layer, name or "the module", process_group, channel_last)
        for name, layer in module.named_modules()
        if isinstance(layer, _BatchNorm)
    }
    for parent in list(module.modules()):
        for name, child in list(parent._modules.items()):  # named_children would skip a layer's second name
            if child in new or parent in new:
                new.get(parent, parent)._modules[name] = new.get(child, child)
    return new.get(module, module)


def _synchronised(layer: Any, name: str, process_group: Any, channel_last: bool) -> SyncBatchNorm:
    tensors = {key: getattr(layer, key) for key in _TENSORS}
    if any(map(is_lazy, tensors.values())):
        raise ValueError(f"{name} is a lazy batch norm without its size. Run one batch through the model first.")
    if not all(tensors[key] is None or isinstance(tensors[key], nn.Parameter) for key in _TENSORS[:2]):
        raise ValueError(f"{name} computes its weight or bias. Convert the model before pruning or parametrizing it.")
    if not type(layer).forward.__module__.startswith(("torch.", "apex.")):
        warnings.warn(f"SyncBatchNorm replaces {type(layer).__name__}, whose own forward is lost.", stacklevel=2)
    is_ours = isinstance(layer, SyncBatchNorm)
    options = (layer.num_features, layer.eps, layer.momentum, layer.affine, layer.track_running_stats, process_group)
    new = SyncBatchNorm(*options, channel_last or (is_ours and layer.channel_last), is_ours and layer.fuse_relu, "meta")
    for key, tensor in tensors.items():
        setattr(new, key, tensor)
    if hasattr(layer, "qconfig"):
        new.qconfig = layer.qconfig
    return new.train(layer.training)


def create_syncbn_process_group(group_size: int) -> Any:
    """Split the ranks into runs of `group_size`, and return this rank's group, or None for 0. All ranks call it."""
    if group_size == 0:
        return None
    if not has_process_group():
        raise RuntimeError(
            f"groups of {group_size} ranks need torch.distributed.init_process_group to be called first."
        )
    if group_size < 0 or dist.get_world_size() % group_size:
        raise AssertionError(f"the group size is {group_size}, but must divide the {dist.get_world_size()} ranks.")
    runs = [list(range(first, first + group_size)) for first in range(0, dist.get_world_size(), group_size)]
    return list(map(new_group, runs))[dist.get_rank() // group_size]
