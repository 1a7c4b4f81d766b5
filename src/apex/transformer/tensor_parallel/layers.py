"""An embedding and two linear layers with sharded weights. Activations are (sequence, batch, features)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex.transformer import parallel_state
from apex.transformer._checks import share_of
from apex.transformer._device import current_device
from apex.transformer._tagged import TaggedModule
from apex.transformer.tensor_parallel import mappings
from apex.transformer.tensor_parallel._linear import linear_with_grad_accumulation_and_async_allreduce
from apex.transformer.tensor_parallel._shards import (
    InitMethod,
    _initialize_affine_weight_cpu,
    _initialize_affine_weight_gpu,
    copy_tensor_model_parallel_attributes,
    param_is_not_tensor_parallel_duplicate,
    set_defaults_if_not_set_tensor_model_parallel_attributes,
    set_tensor_model_parallel_attributes,
)

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "_initialize_affine_weight_cpu",
    "_initialize_affine_weight_gpu",
    "copy_tensor_model_parallel_attributes",
    "linear_with_grad_accumulation_and_async_allreduce",
    "param_is_not_tensor_parallel_duplicate",
    "set_defaults_if_not_set_tensor_model_parallel_attributes",
    "set_tensor_model_parallel_attributes",
]


class _ShardedLayer(TaggedModule):
    """Holds this rank's shard of a matrix whose two named sizes are `sizes`."""

    bias: Any

    def __init__(
        self,
        sizes: dict[str, int],
        dim: int,
        stride: int,
        init_method: InitMethod,
        dtype: torch.dtype,
        on_cpu: bool,
        keep_whole: bool = False,
    ) -> None:
        super().__init__()
        rows, columns = shape = list(sizes.values())
        shape[dim] = share_of(list(sizes)[dim], shape[dim], parallel_state.get_tensor_model_parallel_world_size())
        self.weight = nn.Parameter(torch.empty(shape, dtype=dtype, device="cpu" if on_cpu else current_device()))
        self.master_weight = None
        if on_cpu:
            self.master_weight = _initialize_affine_weight_cpu(
                self.weight, rows, columns, shape[dim], dim, init_method, stride, keep_whole, params_dtype=dtype
            )
        else:
            _initialize_affine_weight_gpu(self.weight, init_method, dim, stride)

    def _add_bias(self, present: bool) -> None:
        self.register_parameter("bias", nn.Parameter(self.weight.new_zeros(len(self.weight))) if present else None)

    def extra_repr(self) -> str:
        return f"shard={tuple(self.weight.shape)}"


class VocabParallelEmbedding(_ShardedLayer):
    """An embedding whose rows are cut over the group. An id outside the whole vocabulary gives zeros."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        init_method: InitMethod = nn.init.xavier_normal_,
        *,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
    ) -> None:
        sizes = {"num_embeddings": num_embeddings, "embedding_dim": embedding_dim}
        super().__init__(sizes, 0, 1, init_method, params_dtype, use_cpu_initialization)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.num_embeddings_per_partition = len(self.weight)
        self.vocab_start_index = parallel_state.get_tensor_model_parallel_rank() * len(self.weight)
        self.vocab_end_index = self.vocab_start_index + len(self.weight)

    def forward(self, input_: Tensor) -> Tensor:
        ids = input_ - self.vocab_start_index
        nearest = ids.clamp(0, self.num_embeddings_per_partition - 1)
        rows = F.embedding(nearest, self.weight).masked_fill((ids != nearest)[..., None], 0.0)
        return mappings.reduce_from_tensor_model_parallel_region(rows)


class ColumnParallelLinear(_ShardedLayer):
    """x·Wᵀ + b, with the output features cut over the group. Returns (output, the bias if `skip_bias_add` else None).

    With `sequence_parallel_enabled`, the input is this rank's piece of the sequence.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: InitMethod = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        skip_bias_add: bool = False,
        *,
        no_async_tensor_model_parallel_allreduce: bool = False,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
        gradient_accumulation_fusion: bool = False,
        sequence_parallel_enabled: bool = False,
        accumulation_in_fp16: bool | None = None,
    ) -> None:
        if sequence_parallel_enabled and gather_output:
            raise RuntimeError("sequence_parallel_enabled needs gather_output=False.")
        sizes = {"output_size": output_size, "input_size": input_size}
        super().__init__(
            sizes, 0, stride, init_method, params_dtype, use_cpu_initialization, keep_master_weight_for_test
        )
        self.input_size, self.output_size, self.output_size_per_partition = input_size, output_size, len(self.weight)
        self.gather_output, self.skip_bias_add = gather_output, skip_bias_add
        self.gradient_accumulation_fusion = gradient_accumulation_fusion
        self.sequence_parallel_enabled = sequence_parallel_enabled
        self._add_bias(bias)
        if bias:
            set_tensor_model_parallel_attributes(self.bias, True, 0, stride)

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        output = linear_with_grad_accumulation_and_async_allreduce(
            input_, self.weight, added, self.gradient_accumulation_fusion, True, self.sequence_parallel_enabled
        )
        return mappings.gather_from_tensor_model_parallel_region(output) if self.gather_output else output, returned


class RowParallelLinear(_ShardedLayer):
    """x·Wᵀ + b, with the input features cut over the group. Returns (output, the bias if `skip_bias_add` else None).

    With `sequence_parallel_enabled`, the output is this rank's piece of the sequence, and the trainer must sum the
    gradient of the bias over the group.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: InitMethod = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        skip_bias_add: bool = False,
        *,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
        gradient_accumulation_fusion: bool = False,
        sequence_parallel_enabled: bool = False,
        accumulation_in_fp16: bool | None = None,
    ) -> None:
        if sequence_parallel_enabled and not input_is_parallel:
            raise RuntimeError("sequence_parallel_enabled needs input_is_parallel=True.")
        sizes = {"output_size": output_size, "input_size": input_size}
        super().__init__(
            sizes, 1, stride, init_method, params_dtype, use_cpu_initialization, keep_master_weight_for_test
        )
        self.input_size, self.output_size, self.input_size_per_partition = input_size, output_size, self.weight.size(1)
        self.input_is_parallel, self.skip_bias_add = input_is_parallel, skip_bias_add
        self.gradient_accumulation_fusion = gradient_accumulation_fusion
        self.sequence_parallel_enabled = sequence_parallel_enabled
        self._add_bias(bias)
        if bias:
            self.bias.sequence_parallel_enabled = sequence_parallel_enabled

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        x = input_ if self.input_is_parallel else mappings.scatter_to_tensor_model_parallel_region(input_)
        partial = linear_with_grad_accumulation_and_async_allreduce(
            x, self.weight, None, self.gradient_accumulation_fusion, False
        )
        if self.sequence_parallel_enabled:
            output = mappings.reduce_scatter_to_sequence_parallel_region(partial)
        else:
            output = mappings.reduce_from_tensor_model_parallel_region(partial)
        if self.skip_bias_add or self.bias is None:
            return output, self.bias
        return output + self.bias, None
