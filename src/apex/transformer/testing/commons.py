"""Toy models and step functions, for tests of the parallel layers and the pipeline schedules."""

import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex.transformer import tensor_parallel
from apex.transformer.pipeline_parallel.utils import average_losses_across_data_parallel_group

__path__: list[str] = []  # as for a package, so that importing a name that is left out says why

StepResult = tuple[Tensor, Callable[[Tensor], tuple[Tensor, dict[str, Tensor]]]]


def set_random_seed(seed: int) -> None:
    """Seed Python, NumPy, PyTorch and the tensor-parallel tracker."""
    import numpy  # which nothing else in apex needs

    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


class IdentityLayer(nn.Module):
    """Returns its one parameter, which starts as normal values times `scale`."""

    def __init__(self, size: Any, scale: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(scale * torch.randn(size))

    def forward(self) -> Tensor:
        return self.weight


class _Stage(nn.Module):
    def __init__(self, pre_process: bool, post_process: bool) -> None:
        super().__init__()
        self.pre_process, self.post_process = pre_process, post_process
        self.input_tensor: Tensor | None = None

    def set_input_tensor(self, input_tensor: Any) -> None:
        """The previous stage's output, bare or first in a list. It takes the place of the argument of `forward`."""
        self.input_tensor = input_tensor[0] if isinstance(input_tensor, (list, tuple)) else input_tensor

    def _input(self, x: Tensor | None) -> Tensor | None:
        return x if self.input_tensor is None else self.input_tensor


class MyModel(_Stage):
    """A pipeline stage of one square linear layer, `layer.layer`."""

    def __init__(
        self,
        hidden_size: int,
        pre_process: bool = False,
        post_process: bool = False,
        *,
        add_encoder: bool = False,
        add_decoder: bool = False,
    ) -> None:
        super().__init__(pre_process, post_process)
        self.layer = nn.Sequential()
        self.layer.add_module("layer", nn.Linear(hidden_size, hidden_size))

    def forward(self, x: Tensor | None) -> Tensor:
        return self.layer(self._input(x))


class ToyParallelMLP(_Stage):
    """A pipeline stage of a column-parallel layer, a GELU and a row-parallel layer, on (sequence, batch, hidden)."""

    def __init__(
        self,
        hidden_size: int,
        pre_process: bool = False,
        post_process: bool = False,
        *,
        add_encoder: bool = False,
        add_decoder: bool = False,
        sequence_parallel_enabled: bool = False,
    ) -> None:
        super().__init__(pre_process, post_process)
        self.sequence_parallel_enabled = sequence_parallel_enabled
        self.dense_h_to_4h = tensor_parallel.ColumnParallelLinear(
            hidden_size, 4 * hidden_size, gather_output=False, sequence_parallel_enabled=sequence_parallel_enabled
        )
        self.dense_4h_to_h = tensor_parallel.RowParallelLinear(
            4 * hidden_size, hidden_size, input_is_parallel=True, sequence_parallel_enabled=sequence_parallel_enabled
        )

    def forward(self, x: Tensor | None) -> Tensor:
        return self.dense_4h_to_h(F.gelu(self.dense_h_to_4h(self._input(x))[0]))[0]


model_provider_func = MyModel
mlp_provider_func = ToyParallelMLP


def fwd_step_func(batch: Any, model: nn.Module) -> StepResult:
    """The model's output, and a function from that to its sum and a report of that sum's data-parallel average."""
    return model(_first(batch)), _summed


class ToyParallelMLPFwdBwdStepFunc:
    """`fwd_step_func` for a batch of (batch, sequence, hidden), and a model that takes the sequence first."""

    def __init__(self, sequence_parallel_enabled: bool) -> None:
        self.sequence_parallel_enabled = sequence_parallel_enabled

    def __call__(self, batch: Any, model: nn.Module) -> StepResult:
        if (x := _first(batch)) is not None:  # later stages may have no batch
            x = x.transpose(0, 1).contiguous()
            if self.sequence_parallel_enabled:
                x = tensor_parallel.scatter_to_sequence_parallel_region(x)
        return fwd_step_func(x, model)


def _first(batch: Any) -> Any:
    return batch[0] if isinstance(batch, (list, tuple)) else batch


def _summed(output: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    loss = output.sum()
    return loss, {"avg": average_losses_across_data_parallel_group([loss])}
