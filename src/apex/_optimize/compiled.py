"""Under torch.compile the compiler does the fusing. It is told to keep little of an MLP, and given fp8 products."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from apex._ops.float8.operations import FLOAT8_LINEARS
from apex._optimize import float8_rule
from apex._optimize.patterns.float8 import linear_in_float8
from apex._optimize.site import Site
from apex._runtime.gate import PLAIN_TYPES
from apex._runtime.operands import operand_dtype
from apex._runtime.precision import HALF_DTYPES, autocast_dtype
from apex._runtime.torch_private import is_plainly_compiled
from apex._runtime.torch_private.calls import hook_tables, is_inside_compiled_checkpoint

_PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, FLOAT8_LINEARS.forward_operator.operator]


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


def wide_linear(module: nn.Linear, input: Tensor) -> Tensor:
    """The forward of one that may gain by fp8."""
    weight = module.weight
    is_plain = is_plainly_compiled() and type(input) in PLAIN_TYPES and type(weight) in PLAIN_TYPES
    if (
        is_plain
        and float8_rule.has_products(input.device)
        and operand_dtype(input, autocast_dtype(input)) in HALF_DTYPES
    ):
        return linear_in_float8(*float8_rule.gaining_tokens([weight.shape]), input, weight, module.bias)
    return nn.Linear.forward(module, input)


def _contexts() -> Any:
    """A checkpoint of the user's around this one keeps even less, and must have its way."""
    return create_selective_checkpoint_contexts([] if is_inside_compiled_checkpoint() else _PRODUCTS)
