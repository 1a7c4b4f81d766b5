"""The private PyTorch names that operations rely on. (Those of amp's O1 are in `apex.amp._autograd_casts`.)"""

import functools
import importlib
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._runtime.torch_private.lookup import find, note_gone
from apex._runtime.torch_private.profiling import is_profiled

_TRACING_MODES = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_plain_eager() -> bool:
    """False while anything traces or transforms operators, since a kernel launch would be invisible to it."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or (torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)))
    )


# How many `TorchDispatchMode`s see this thread's operators.
dispatch_modes = torch._C._len_torch_dispatch_stack


def is_exporting() -> bool:
    """Up to PyTorch 2.11, the public function is true under torch.compile too. 2.16 has no flag."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def is_plainly_compiled() -> bool:
    """Whether torch.compile is tracing, and not for export or under a transform that an operator has no rule for."""
    return torch.compiler.is_dynamo_compiling() and not (
        is_exporting() or torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without its second of imports."""
    function._dynamo_marked_constant = True
    return function


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply` without its Python wrapper, which serves only transforms. For plain eager code."""
    try:
        return super(torch.autograd.Function, function).apply
    except AttributeError:
        note_gone("torch._C._FunctionBase.apply")
        return function.apply


_keys_of = torch._C._dispatch_keys
_PLAIN_KEYS = functools.reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(key).raw_repr()
        for name, key in torch._C.DispatchKey.__members__.items()
        if re.fullmatch(r"ADInplaceOrView|Autocast\w+|(Autograd)?(CPU|CUDA|HIP|MPS|XPU|Meta|PrivateUse1)", name)
    ),
)


def holds_its_values(tensor: Tensor) -> bool:
    """Whether a tensor is just its strided memory. What PyTorch might add later is taken not to be.

    Not so: sparse and nested ones, lazy negations and zeros, and the wrappers of transforms and of subclasses.
    """
    return _keys_of(tensor).raw_repr() | _PLAIN_KEYS == _PLAIN_KEYS


def is_lazy_zero(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def materialised(tensor: Tensor) -> Tensor:
    """Lazy zeros, which some derivatives give, cannot be written, and some of PyTorch's operators misread them."""
    return tensor.clone() if not torch.compiler.is_compiling() and is_lazy_zero(tensor) else tensor


# A counter that rises when a tensor is written, other than through `.data`.
version_of = operator.attrgetter("_version")


def versions(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(version_of, tensors))


# A table that cannot be read is taken to hold a hook.
_optimizer_module = importlib.import_module("torch.optim.optimizer")
_global_pre_hooks = find("_global_optimizer_pre_hooks", _optimizer_module, otherwise=True)
_global_post_hooks = find("_global_optimizer_post_hooks", _optimizer_module, otherwise=True)


def has_step_post_hooks(optimizer: torch.optim.Optimizer) -> bool:
    try:
        return bool(_global_post_hooks or optimizer._optimizer_step_post_hooks)
    except AttributeError as error:
        note_gone(f"torch.optim.Optimizer.{error.name}")
        return True


def is_step_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or a profiler is waiting for `step`."""
    try:
        return bool(
            is_profiled()
            or _global_pre_hooks
            or optimizer._optimizer_step_pre_hooks
            or _global_post_hooks
            or optimizer._optimizer_step_post_hooks
        )
    except AttributeError as error:
        note_gone(f"torch.optim.Optimizer.{error.name}")
        return True


_has_context = find("_C._cuda_hasPrimaryContext", is_expected=torch.backends.cuda.is_built(), otherwise=lambda _: True)


def gpus_in_use() -> int:
    """On how many this process has run anything. Where PyTorch does not tell, all are counted."""
    if not torch.cuda.is_initialized():
        return 0
    return sum(map(_has_context, range(torch.cuda.device_count())))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_outermost_backward(function: Callable[[], None]) -> None:
    """During a backward pass: call `function` when it has ended, and so has any that it runs inside."""

    def finish() -> None:
        if (outer := torch._C._current_autograd_node()) is None:
            function()
            return

        def hand_on(*_: Any) -> None:
            handle.remove()
            after_outermost_backward(function)

        handle = outer.register_hook(hand_on)

    torch.autograd.Variable._execution_engine.queue_callback(finish)


def parameters_of(module: torch.nn.Module) -> list[Tensor]:
    """`list(module.parameters())` in a third of the time."""
    found: dict[int, Any] = {}
    seen, pending = set(), [module]
    try:
        while pending:
            if (current := pending.pop()) is not None and current not in seen:
                seen.add(current)
                for p in current._parameters.values():
                    found[id(p)] = p
                if current._modules:
                    pending += reversed(list(current._modules.values()))  # type: ignore[arg-type]
    except AttributeError as error:
        note_gone(f"torch.nn.Module.{error.name}")
        return list(module.parameters())
    found.pop(id(None), None)
    return list(found.values())


def function_modes() -> list[Any]:
    """This thread's stack of `TorchFunctionMode`s."""
    return torch.overrides._get_current_function_mode_stack()


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


def runs_outside_python(module: torch.nn.Module) -> bool:
    """Whether the module is compiled, scripted or has had its forward replaced, as by a CUDA graph."""
    is_compiled = module._compiled_call_impl is not None or "_orig_mod" in module._modules
    return is_compiled or isinstance(module, torch.jit.ScriptModule) or "forward" in vars(module)
