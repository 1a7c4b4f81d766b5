"""Data-parallel training."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, SupportsFloat

import torch.distributed as dist
from torch import Tensor, nn

from apex._distributed import flat as _flat
from apex._distributed.agreement import check_agreement
from apex._distributed.broadcast import broadcast_parameters
from apex._distributed.collectives import require_process_group
from apex._runtime import gate
from apex._runtime.torch_private import is_in_backward
from apex.parallel._averaging import Averager, Options
from apex.parallel._flat_calls import Reducer, apply_flat_dist_call, flat_dist_call, split_by_type

__all__ = [
    "DistributedDataParallel",
    "Reducer",
    "apply_flat_dist_call",
    "flat_dist_call",
    "flatten",
    "split_by_type",
    "unflatten",
]

_AGREED = ("message_size", "delay_allreduce", "allreduce_always_fp32", "gradient_average", "gradient_predivide_factor")


def flatten(bucket: Sequence[Tensor]) -> Tensor:
    """All elements in one vector."""
    return _flat.flatten(bucket)


def unflatten(coalesced: Tensor, bucket: Sequence[Tensor]) -> list[Tensor]:
    """Views into `coalesced`, with the shapes of the tensors in `bucket`."""
    return _flat.unflatten(coalesced, bucket)


class DistributedDataParallel(nn.Module):
    """Gives every rank rank 0's parameters, and makes each backward pass end with the same gradients on all ranks.

        .grad ← post·Σ(.grad / gradient_predivide_factor),   post = the factor / ranks if gradient_average, else 1

    Buckets of `message_size` elements leave while backward runs, unless `delay_allreduce`. `allreduce_always_fp32`
    sums 16-bit gradients in float32. With `retain_allreduce_buffers`, gradients are views into `allreduce_buffers`.
    Buffers are never synchronised. The other options are hints without effect.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10000000,
        delay_allreduce: bool = False,
        shared_param: Any = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: Any = None,
        prof: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"module is a {type(module).__name__}, but it must be an nn.Module.")
        if not isinstance(message_size, SupportsFloat):
            raise TypeError(f"message_size is {message_size!r}, but it must be a number. There is no device_ids here.")
        if shared_param is not None:
            raise ValueError("shared_param is no longer an option. Shared parameters work without it.")
        if delay_allreduce and (num_allreduce_streams > 1 or allreduce_trigger_params is not None):
            raise ValueError(
                "delay_allreduce sends nothing during backward, so it cannot be combined with "
                "num_allreduce_streams above 1 or with allreduce_trigger_params."
            )
        if not gradient_predivide_factor > 0:
            raise ValueError(f"gradient_predivide_factor is {gradient_predivide_factor}, but it must be above 0.")
        require_process_group("DistributedDataParallel")
        self.module, self.world_size = module, float(dist.get_world_size())
        self.message_size, self.delay_allreduce, self.shared_param = message_size, delay_allreduce, shared_param
        self.allreduce_trigger_params = None if allreduce_trigger_params is None else list(allreduce_trigger_params)
        self.retain_allreduce_buffers, self.allreduce_always_fp32 = retain_allreduce_buffers, allreduce_always_fp32
        self.num_allreduce_streams, self.allreduce_communicators = num_allreduce_streams, allreduce_communicators
        self.gradient_average, self.gradient_predivide_factor = gradient_average, gradient_predivide_factor
        self.gradient_average_split_factor, self.prof = gradient_average_split_factor, prof
        if (first := next(module.parameters(), None)) is not None:
            check_agreement({name: float(getattr(self, name) or 0) for name in _AGREED}, None, first.device)
        broadcast_parameters(module.parameters())
        self._averager = Averager(module, self._options())

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._before_forward()
        return self.module(*inputs, **kwargs)

    def enable_allreduce(self) -> None:
        """The next backward pass reduces all that has accumulated."""
        self._averager.is_enabled = True

    def disable_allreduce(self) -> None:
        """Backward passes from now on only accumulate. What counts is the switch during backward, not forward."""
        self._averager.is_enabled = False

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate."""
        was_enabled = self._averager.is_enabled
        self.disable_allreduce()
        try:
            yield
        finally:
            self._averager.is_enabled = was_enabled

    @property
    def allreduce_buffers(self) -> list[Tensor]:
        """With `retain_allreduce_buffers`: the gradients of the last pass, in one flat tensor for each dtype."""
        return self._averager.retained

    def __getstate__(self) -> dict[str, Any]:
        """Without the buckets and process groups. A copy reduces its own gradients."""
        return {**super().__getstate__(), "_averager": self._averager.is_enabled, "allreduce_communicators": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._averager = Averager(self.module, self._options())
        self._averager.is_enabled = state["_averager"]

    @gate.never_compiled
    def _before_forward(self) -> None:
        if not is_in_backward():  # where checkpointing may call us
            self._averager.module, self._averager.options = self.module, self._options()
            self._averager.follow_module()

    def _options(self) -> Options:
        factor = self.gradient_predivide_factor
        ranks = dist.get_world_size() if dist.is_initialized() else self.world_size
        return Options(
            before=1 / factor,
            after=factor / ranks if self.gradient_average else 1.0,
            in_float32=self.allreduce_always_fp32,
            bucket_elements=self.message_size,
            overlaps=not self.delay_allreduce,
            retains=self.retain_allreduce_buffers,
        )
