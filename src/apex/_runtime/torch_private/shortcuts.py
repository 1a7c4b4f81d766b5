"""Private names that only save time. Where one has gone, public ones do its work, after one warning."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._runtime.torch_private import holds_its_values
from apex._runtime.torch_private.lookup import find

_HAS_GPUS = torch.backends.cuda.is_built()
_TensorGuards = find("_C._dynamo.guards.TensorGuards")
_empty_on_gpu = find("_C._dynamo.guards._empty_strided_cuda")
_current_gpu = find("_C._cuda_getDevice", is_expected=_HAS_GPUS) or torch.cuda.current_device
_compare_addresses = find("_C._tensors_data_ptrs_at_indices_equal", is_expected=False)  # not in every release
_environment = find("environ._data", os)
_flatten = find("_utils._flatten_dense_tensors")
_unflatten = find("_utils._unflatten_dense_tensors")
_unpack_hook = find("_C._autograd.SavedTensor.unpack_hook", is_expected=False)  # not in every release
_top_saved_hooks = find("_C._autograd._top_saved_tensors_default_hooks")
_attention_order = find("_C._get_sdp_priority_order")
_clear_saved = find("_C._FunctionBase.maybe_clear_saved_tensors")

# During a backward pass: whether another may run over the same graph.
is_graph_retained: Callable[[], bool] = find("_C._autograd._get_current_graph_task_keep_graph") or (lambda: True)


def is_last_use_of_saved(ctx: Any) -> bool:
    """During a backward pass: whether no other may follow, and what `ctx` saved has been with nobody else.

    A saved-tensor hook may keep a tensor, or give back one that is shared. Checkpointing's computes its own afresh.
    """
    if not _unpack_hook or is_graph_retained():
        return False
    hooks = map(_unpack_hook.fget, ctx._raw_saved_tensors)
    return all(hook is None or getattr(hook, "__module__", None) == "torch.utils.checkpoint" for hook in hooks)


def release_saved(ctx: Any) -> None:
    """During a backward pass: let go now of what `ctx` saved, unless another may follow."""
    _clear_saved(ctx)


def may_join_nodes() -> bool:
    """Whether no hook waits for the tensors that are saved, and the names that `OneNode` needs are there."""
    return bool(_top_saved_hooks and _attention_order and _clear_saved) and _top_saved_hooks(True) is None


def attention_order() -> tuple[int, ...]:
    """In which `scaled_dot_product_attention` tries its kernels. Empty where PyTorch does not tell."""
    return tuple(_attention_order()) if _attention_order else ()


def variable_test(name: str) -> Callable[[], bool]:
    """Whether `name` is set. `os.environ` answers by catching an exception, which takes as long as the whole gate."""
    if _environment is None:
        return functools.partial(os.environ.__contains__, name)
    return functools.partial(_environment.__contains__, os.environ.encodekey(name))


def metadata_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that other tensors have the type, device, dtype, shape and strides of these. It keeps none alive.

    It also fails where autocast has been switched since, and may for a tensor that is given twice.
    """
    if _TensorGuards is not None:
        return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    wanted = _metadata(tensors)
    return lambda *others: _metadata(others) == wanted


def _metadata(tensors: Sequence[Any]) -> list[Any]:
    each = [
        isinstance(t, Tensor)
        and holds_its_values(t)
        and (type(t), t.device, t.dtype, t.shape, t.stride(), t.requires_grad)
        for t in tensors
    ]
    # NaN equals nothing, so what cannot be described is never recognised.
    return [*(found or float("nan") for found in each), *map(torch.is_autocast_enabled, ("cpu", "cuda"))]


def addresses_of(tensors: Sequence[Tensor], known: list[int], positions: list[int]) -> list[int]:
    """Each tensor's address: `known` itself, if that is quicker to confirm. `positions` count from 0."""
    if _compare_addresses and type(tensors) is list and _compare_addresses(tensors, known, positions):
        return known
    return list(map(Tensor.data_ptr, tensors))


def empty_like_each(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For dense tensors. Inductor's allocator takes half the time of the operator, but knows only the current GPU."""
    if _empty_on_gpu and tensors[0].is_cuda and set(map(Tensor.get_device, tensors)) == {_current_gpu()}:
        return [_empty_on_gpu(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in tensors]
    return list(map(torch.empty_like, tensors))


def appending_empty(like: Tensor) -> Callable[[list[Any]], None]:
    """A function that appends a new tensor, laid out as `like` is, to a list."""
    layout, index = (tuple(like.shape), like.stride()), like.get_device()
    public = functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)
    if not (_empty_on_gpu and like.is_cuda):
        return lambda table: table.append(public())
    quick = functools.partial(_empty_on_gpu, *layout, like.dtype)
    return lambda table: table.append(quick() if _current_gpu() == index else public())


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    """The elements of one or more tensors in one vector. One contiguous tensor gives a view."""
    if _flatten:
        return _flatten(tensors)
    vectors = [tensor.contiguous().view(-1) for tensor in tensors]
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors)


def unflattened(flat: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views into `flat`, with the shapes of `tensors`, except that an empty one may be a vector."""
    if _unflatten:
        return _unflatten(flat, tensors)
    starts = itertools.accumulate(map(Tensor.numel, tensors), initial=0)
    # Not `split`, whose views autograd does not let anyone write.
    return [flat.narrow(0, start, like.numel()).view(like.shape) for start, like in zip(starts, tensors)]
