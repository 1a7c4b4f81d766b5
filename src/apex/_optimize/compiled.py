"""Under torch.compile the compiler does the fusing. It is only told to keep as little of an MLP as ours does."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from apex._optimize.site import Site
from apex._runtime.torch_private import is_plainly_compiled
from apex._runtime.torch_private.calls import hook_tables, is_inside_compiled_checkpoint

_PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]


def is_mlp(module: nn.Module, site: Site) -> bool:
    """Whether its forward has no effects, and holds an MLP or its first half. The compiler asks before any call."""
    matrices = [p for p in module.parameters() if p.dim() == 2 and p.is_floating_point()]
    if "mlp" not in site.kinds or not 0 < len(matrices) < 4 or len(inspect.signature(module.forward).parameters) != 1:
        return False
    examples = (torch.empty(2, 3, n, dtype=matrices[0].dtype, device=matrices[0].device) for n in matrices[0].shape)
    findings = (finding for example in examples for finding in site.would_find(module, example))
    return any(found.kind == "mlp" and (len(matrices) == 1 or not found.left_because) for found in findings)


def keeping_only_products(forward: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Backward then computes the activation again, within a pass that it makes anyway."""
    has_hooks = any(len(table) > 0 for part in module.modules() for table in hook_tables(part))
    if has_hooks or not (is_plainly_compiled() and torch.is_grad_enabled()):
        return forward(module, *args, **kwargs)
    return checkpoint(functools.partial(forward, module), *args, use_reentrant=False, context_fn=_contexts, **kwargs)


def _contexts() -> Any:
    """A checkpoint of the user's around this one keeps even less, and must have its way."""
    return create_selective_checkpoint_contexts([] if is_inside_compiled_checkpoint() else _PRODUCTS)
