"""The private names behind a tensor subclass that has no memory of its own."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel.distributed import _DDPSink
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

__all__ = ["TorchDispatchMode", "tree_map_only"]

without_subclass_functions = torch._C.DisableTorchFunctionSubclass
outside_compiler: Callable[..., Any] = torch._disable_dynamo  # `torch.compiler.disable`, importing at the first call


def hollow_like(kind: type, layout: Tensor, device: torch.device) -> Any:
    """C++ code that asks for its address gets an error, not a null pointer."""
    tensor: Tensor = Tensor._make_wrapper_subclass(
        kind, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
    )
    with without_subclass_functions():
        torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def take_layout(hollow: Tensor, real: Tensor) -> None:
    """Gives it the memory, shape and strides of `real`, unseen by autograd."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView(), torch.no_grad():
        hollow.set_(real.untyped_storage(), real.storage_offset(), real.shape, real.stride())


def inference_mode_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """A view is an inference tensor exactly if its base is, whatever the mode."""
    is_inference = tensor.is_inference()
    return contextlib.nullcontext() if is_inference == torch.is_inference_mode_enabled() else _mode(is_inference)


_mode = torch._C._InferenceMode


def is_composite(operator: Any) -> bool:
    """Autograd takes such operators apart, so a subclass meets them only in inference mode."""
    return _has_kernel(operator.name())


@functools.cache
def _has_kernel(name: str) -> bool:
    return name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, "CompositeImplicitAutograd"
    )


def is_in_function_forward() -> bool:
    """Whether an autograd Function's `forward` is running, which turns both kinds of gradient off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def will_run(node: Any) -> bool:
    """Whether the backward pass that is under way needs the node."""
    return torch._C._will_engine_execute_node(node)


def function_of(node: Any) -> type | None:
    """The autograd Function that made the node, if it is not one of PyTorch's own."""
    return getattr(node, "_forward_cls", None)


def passes_gradients_on(node: Any) -> bool:
    """Whether it is the node that DDP puts on a model's outputs, and each of them has the edge of the same number."""
    return function_of(node) is _DDPSink and len(node.next_functions) == len(node._input_metadata)
