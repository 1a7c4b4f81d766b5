"""The private PyTorch names that operations rely on. (Those of amp's O1 are in `apex.amp._autograd_casts`.)"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_TRACING_MODES = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)


def is_plain_eager() -> bool:
    """False while anything traces or transforms operators, since a kernel launch would be invisible to it."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or (torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)))
    )


def is_exporting() -> bool:
    """`torch.compiler.is_exporting()`, which in PyTorch 2.11 is true under torch.compile too."""
    return torch.compiler._is_exporting_flag


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply` without its Python wrapper, which serves only transforms. For plain eager code."""
    return super(torch.autograd.Function, function).apply


def is_batched(tensor: Tensor) -> bool:
    """Whether `tensor` is one of the storageless gradients that `autograd.grad(is_grads_batched=True)` passes."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def has_storage(*tensors: Tensor | None) -> bool:
    """False for a tensor that has escaped from a transform, among others."""
    return all(tensor is None or torch._C._has_storage(tensor) for tensor in tensors)


_compare_addresses = getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", None)  # only in builds for GPUs


def addresses_of(tensors: Sequence[Tensor], known: list[int], positions: list[int]) -> list[int]:
    """Each tensor's address: `known` itself, if that is quicker to confirm. `positions` count from 0."""
    if _compare_addresses and type(tensors) is list and _compare_addresses(tensors, known, positions):
        return known
    return list(map(Tensor.data_ptr, tensors))


version_of = operator.attrgetter(
    "_version"
)  # a counter that rises when a tensor is written, other than through `.data`


def versions(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(version_of, tensors))


_allocate_on_gpu = getattr(getattr(torch._C._dynamo, "guards", None), "_empty_strided_cuda", None)


def empty_like_each(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For dense tensors. Inductor's allocator takes half the time of the operator, but knows only the current GPU."""
    if (
        _allocate_on_gpu
        and tensors[0].is_cuda
        and set(map(Tensor.get_device, tensors)) == {torch.cuda.current_device()}
    ):
        return [_allocate_on_gpu(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in tensors]
    return list(map(torch.empty_like, tensors))


def has_step_post_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(_global_optimizer_post_hooks or getattr(optimizer, "_optimizer_step_post_hooks", None))


def is_profiled() -> bool:
    return torch.autograd._profiler_enabled()


def is_step_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or a profiler is waiting for `step`."""
    return bool(
        torch.autograd._profiler_enabled()
        or _global_optimizer_pre_hooks
        or optimizer._optimizer_step_pre_hooks
        or _global_optimizer_post_hooks
        or optimizer._optimizer_step_post_hooks
    )


def gpus_in_use() -> int:
    """On how many this process has run anything."""
    if not torch.cuda.is_initialized():
        return 0
    return sum(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))  # type: ignore[attr-defined]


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


def collective_counter(group: Any) -> Callable[[], int]:
    """Reads a count that changes with every collective on `group`. It stays 0 for a backend that keeps none."""
    group = group or torch.distributed.group.WORLD
    try:
        group._get_sequence_number_for_group()
    except RuntimeError:
        return int
    return group._get_sequence_number_for_group


def parameters_of(module: torch.nn.Module) -> list[Tensor]:
    """`list(module.parameters())` in a third of the time."""
    found: dict[int, Any] = {}
    seen, pending = set(), [module]
    while pending:
        if (current := pending.pop()) is not None and current not in seen:
            seen.add(current)
            for p in current._parameters.values():
                found[id(p)] = p
            if current._modules:
                pending += reversed(list(current._modules.values()))  # type: ignore[arg-type]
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
