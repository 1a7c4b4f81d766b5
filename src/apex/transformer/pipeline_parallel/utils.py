"""The process's microbatch calculator and timers, and helpers for a training loop."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from apex._distributed.collectives import all_reduce
from apex._ops import scaling
from apex._ops.multi_tensor import TensorLists
from apex.transformer import parallel_state
from apex.transformer._checks import positive
from apex.transformer._device import current_device
from apex.transformer.enums import ModelType
from apex.transformer.microbatches import NumMicroBatchesCalculator, build_num_microbatches_calculator
from apex.transformer.pipeline_parallel._printing import is_last_rank, print_rank_0, print_rank_last, report_memory
from apex.transformer.pipeline_parallel._timers import _Timers
from apex.transformer.tensor_parallel.layers import param_is_not_tensor_parallel_duplicate

__all__ = [
    "average_losses_across_data_parallel_group",
    "calc_params_l2_norm",
    "get_current_global_batch_size",
    "get_kth_microbatch",
    "get_ltor_masks_and_position_ids",
    "get_micro_batch_size",
    "get_model_type",
    "get_num_microbatches",
    "get_timers",
    "is_last_rank",
    "listify_model",
    "print_rank_0",
    "print_rank_last",
    "report_memory",
    "setup_microbatch_calculator",
    "unwrap_model",
    "update_num_microbatches",
]

# Callers read and assign these, so they are looked up at each use.
_GLOBAL_NUM_MICROBATCHES_CALCULATOR: NumMicroBatchesCalculator | None = None
_GLOBAL_TIMERS: _Timers | None = None


def setup_microbatch_calculator(
    rank: int,
    rampup_batch_size: Sequence[int | str] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> None:
    """Make the process's calculator, once. `rampup_batch_size` is None, or [start, increment, samples]."""
    if _GLOBAL_NUM_MICROBATCHES_CALCULATOR is not None:
        raise AssertionError(
            "there is a microbatch calculator already. _reconfigure_microbatch_calculator replaces it."
        )
    _reconfigure_microbatch_calculator(rank, rampup_batch_size, global_batch_size, micro_batch_size, data_parallel_size)


def _reconfigure_microbatch_calculator(
    rank: int,
    rampup_batch_size: Sequence[int | str] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> None:
    global _GLOBAL_NUM_MICROBATCHES_CALCULATOR
    _GLOBAL_NUM_MICROBATCHES_CALCULATOR = build_num_microbatches_calculator(
        rank, rampup_batch_size, global_batch_size, micro_batch_size, data_parallel_size
    )


def _calculator() -> NumMicroBatchesCalculator:
    if _GLOBAL_NUM_MICROBATCHES_CALCULATOR is None:
        raise AssertionError("there is no microbatch calculator. Call setup_microbatch_calculator first.")
    return _GLOBAL_NUM_MICROBATCHES_CALCULATOR


def get_micro_batch_size() -> int:
    """The number of samples in a microbatch."""
    return _calculator().micro_batch_size


def get_num_microbatches() -> int:
    """The number of microbatches that a replica now runs in a step."""
    return _calculator().get()


def get_current_global_batch_size() -> int:
    """The number of samples that all replicas together now take in a step."""
    return _calculator().get_current_global_batch_size()


def update_num_microbatches(consumed_samples: int, consistency_check: bool = True) -> None:
    """Let a ramp-up follow `consumed_samples`. With `consistency_check`, a batch that does not divide raises."""
    _calculator().update(consumed_samples, consistency_check)


def get_kth_microbatch(batch: Any, k: int) -> Any:
    """From a list or tuple of tensors, the list of their k-th stretches of rows. Anything else comes back whole."""
    return _microbatch(batch, k, get_micro_batch_size()) if isinstance(batch, (list, tuple)) else batch


def _split_batch_into_microbatch(
    batch: Sequence[Any], *, _micro_batch_size: int | None = None, _global_batch_size: int | None = None
) -> Iterator[list[Any]]:
    """Each whole microbatch of a global batch in turn. The sizes default to the calculator's."""
    size = get_micro_batch_size() if _micro_batch_size is None else _micro_batch_size
    total = get_current_global_batch_size() if _global_batch_size is None else _global_batch_size
    for k in range(total // positive("_micro_batch_size", size)):
        yield _microbatch(batch, k, size)


def _microbatch(batch: Sequence[Any], k: int, size: int) -> list[Any]:
    return [_rows(item, k * size, (k + 1) * size) if _has_rows(item) else item for item in batch]


def _has_rows(item: Any) -> bool:
    is_indexed = hasattr(item, "__getitem__") and hasattr(item, "__len__") and not isinstance(item, (Mapping, str))
    return is_indexed and getattr(item, "ndim", 1) > 0


def _rows(item: Any, start: int, end: int) -> Any:
    if not 0 <= start < end <= len(item):
        raise AssertionError(
            f"an entry of the batch has {len(item)} rows, but a microbatch takes {start} to {end - 1}."
        )
    return item[start:end]


def _set_timers() -> None:
    global _GLOBAL_TIMERS
    if _GLOBAL_TIMERS is not None:
        raise AssertionError("the timers are set already.")
    _GLOBAL_TIMERS = _Timers()


def get_timers() -> _Timers:
    """The stopwatches that `_set_timers` made. `timers(name)` has `start`, `stop` and `elapsed`."""
    if _GLOBAL_TIMERS is None:
        raise AssertionError("there are no timers. Call _set_timers first.")
    return _GLOBAL_TIMERS


def listify_model(model: Any) -> list[nn.Module]:
    """A list of chunks, from a single module too."""
    if isinstance(model, list):
        return model
    return list(model) if isinstance(model, tuple) else [model]


def unwrap_model(model: Any, module_instances: Any = (DistributedDataParallel,)) -> Any:
    """The module inside any wrappers of these classes, or the list of those."""
    if isinstance(model, (list, tuple)):
        return [unwrap_model(module, module_instances) for module in model]
    while isinstance(model, module_instances):
        model = model.module
    return model


def get_model_type(model: nn.Module) -> ModelType:
    """The `model_type` of the unwrapped module, by default `encoder_or_decoder`."""
    return getattr(unwrap_model(model), "model_type", ModelType.encoder_or_decoder)


def calc_params_l2_norm(model: Any, bf16: bool) -> float:
    """The norm of one replica's parameters, each counted once. Collective. `bf16` has no effect on the precision."""
    counted = [
        parameter.detach()
        for parameter in nn.ModuleList(listify_model(model)).parameters()
        if param_is_not_tensor_parallel_duplicate(parameter) and not getattr(parameter, "shared", False)
    ]
    square = torch.zeros(1, dtype=torch.float64, device=current_device())
    if counted:
        square += scaling.total_norm([TensorLists([counted])]).to(square).square()
    all_reduce(square, parallel_state.get_model_parallel_group())
    return square.sqrt().item()


def average_losses_across_data_parallel_group(losses: Iterable[Tensor]) -> Tensor:
    """A vector of the mean of each scalar over the data group."""
    values = torch.cat([loss.detach().reshape(1) for loss in losses])
    # Summed in 16 bits, losses whose mean is finite could overflow.
    totals = values.to(torch.promote_types(values.dtype, torch.float32))
    all_reduce(totals, parallel_state.get_data_parallel_group())
    means = totals / parallel_state.get_data_parallel_world_size()
    return means.to(values.dtype) if values.is_floating_point() else means


def get_ltor_masks_and_position_ids(
    data: Tensor, eod_token: int, reset_position_ids: bool, reset_attention_mask: bool, eod_mask_loss: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For (batch, sequence) tokens: the causal mask with True for hidden, the loss mask, and the positions.

    A document ends with `eod_token`. The two resets hide earlier documents, and count positions from its start.
    """
    if data.dim() != 2:
        raise RuntimeError(f"data has shape {tuple(data.shape)}, but must be (batch, sequence).")
    columns = torch.arange(data.shape[1], device=data.device)
    is_end = torch.zeros_like(data, dtype=torch.bool) if eod_token is None else data == eod_token
    starts = torch.where(is_end.roll(1, 1), columns, 0).cummax(1).values
    hidden = (columns > columns[:, None])[None, None]
    if reset_attention_mask:
        hidden = hidden | (columns < starts[:, None, :, None])
    loss_mask = (~is_end).float() if eod_mask_loss else torch.ones_like(data, dtype=torch.float32)
    return hidden, loss_mask, columns - starts if reset_position_ids else columns.repeat(len(data), 1)
