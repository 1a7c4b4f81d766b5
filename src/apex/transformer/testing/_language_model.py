"""What GPT and BERT share: embeddings, pre-norm transformer layers, and a head that is tied to the embedding."""

import contextlib
import zlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex.transformer import parallel_state, tensor_parallel
from apex.transformer._checks import share_of
from apex.transformer.layers import FusedLayerNorm
from apex.transformer.tensor_parallel.layers import linear_with_grad_accumulation_and_async_allreduce


@dataclass(frozen=True)
class Config:
    """The sizes of a whole model. With `dropout`, call `model_parallel_cuda_manual_seed` before training."""

    vocab_size: int = 256
    max_sequence_length: int = 64
    hidden_size: int = 64
    num_layers: int = 4
    num_attention_heads: int = 4
    dropout: float = 0.0
    sequence_parallel: bool = False
    seed: int = 0

    def initial(self, name: str, weight: Tensor) -> Tensor:
        """Fill the whole matrix `name`. It has its own seed, so that it is the same on whichever rank it is made."""
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {name}".encode()))
        return weight.normal_(0.0, 0.02, generator=generator)

    def sharding(self, name: str) -> dict[str, Any]:
        """The keywords that give a parallel layer its share of the initial weight `name`."""
        return {"init_method": lambda weight: self.initial(name, weight), "use_cpu_initialization": True}

    def norm(self) -> FusedLayerNorm:
        """A new layer norm of the model's width."""
        return FusedLayerNorm(self.hidden_size, sequence_parallel_enabled=self.sequence_parallel)


def _randomness(differs_by_rank: bool) -> contextlib.AbstractContextManager[None]:
    return tensor_parallel.get_cuda_rng_tracker().fork() if differs_by_rank else contextlib.nullcontext()


def _dropout(x: Tensor, config: Config, training: bool) -> Tensor:
    """Of the residual stream, which is the same on all ranks of the tensor group unless the sequence is split."""
    if not (training and config.dropout):
        return x
    with _randomness(config.sequence_parallel):
        return F.dropout(x, config.dropout)


class Layer(nn.Module):
    """x += attention(norm(x)), then x += mlp(norm(x)). Each is a column layer followed by a row layer."""

    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size

        def column(name: str, size: int) -> nn.Module:
            return tensor_parallel.ColumnParallelLinear(width, size, gather_output=False, **options(name))

        def row(name: str, size: int) -> nn.Module:
            return tensor_parallel.RowParallelLinear(size, width, input_is_parallel=True, **options(name))

        def options(name: str) -> dict[str, Any]:
            return {"sequence_parallel_enabled": config.sequence_parallel, **config.sharding(f"{index} {name}")}

        self.attention_norm, self.qkv, self.out = config.norm(), column("qkv", 3 * width), row("out", width)
        self.mlp_norm, self.up, self.down = config.norm(), column("up", 4 * width), row("down", 4 * width)

    def forward(self, x: Tensor, visible: Tensor | None, is_causal: bool) -> Tensor:
        # Each head's q, k and v lie together, so that a shard holds whole heads.
        head_size = self.config.hidden_size // self.config.num_attention_heads
        q, k, v = self.qkv(self.attention_norm(x))[0].unflatten(-1, (-1, 3, head_size)).permute(3, 1, 2, 0, 4)
        dropout = self.config.dropout if self.training else 0.0
        with _randomness(dropout > 0):
            heads = F.scaled_dot_product_attention(q, k, v, visible, dropout, is_causal)
        x = x + _dropout(self.out(heads.permute(2, 0, 1, 3).flatten(2))[0], self.config, self.training)
        return x + _dropout(self.down(F.gelu(self.up(self.mlp_norm(x))[0]))[0], self.config, self.training)


class LanguageModel(nn.Module):
    """The stage of the model that `parallel_state` assigns to this rank and chunk."""

    def __init__(self, config: Config, pre_process: bool = True, post_process: bool = True) -> None:
        super().__init__()
        self.config, self.pre_process, self.post_process = config, pre_process, post_process
        # Every stage checks every size, so that all ranks raise together.
        shards = parallel_state.get_tensor_model_parallel_world_size()
        share_of("hidden_size", config.hidden_size, config.num_attention_heads, "num_attention_heads")
        share_of("num_attention_heads", config.num_attention_heads, shards)
        share_of("vocab_size", config.vocab_size, shards)
        indices = _own_layers(config.num_layers)
        if pre_process or post_process:
            sizes = (config.vocab_size, config.hidden_size)
            self.words = tensor_parallel.VocabParallelEmbedding(*sizes, **config.sharding("words"))
            vars(self.words.weight)["shared"] = not pre_process  # a norm over the model counts the first copy only
        if pre_process:
            self.positions = self._table("positions", config.max_sequence_length)
        self.layers = nn.ModuleDict({str(index): Layer(config, index) for index in indices})
        if post_process:
            self.norm = config.norm()
        self._received: Any = None

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        """Take the activation that the previous stage has sent, for the next `forward`."""
        (self._received,) = tensors

    def _table(self, name: str, rows: int) -> nn.Parameter:
        return nn.Parameter(self.config.initial(name, torch.empty(rows, self.config.hidden_size, device="cpu")))

    def _run(
        self,
        tokens: Tensor,
        labels: Tensor | None,
        checkpoint: bool,
        is_causal: bool,
        visible: Tensor | None = None,
        further_embedding: Tensor | None = None,
    ) -> Tensor:
        if tokens is not None and (tokens.dim() != 2 or tokens.shape[1] > self.config.max_sequence_length):
            limit = self.config.max_sequence_length
            raise RuntimeError(f"tokens has shape {tuple(tokens.shape)}, but must be (batch, at most {limit}).")
        x, self._received = self._embed(tokens, further_embedding) if self.pre_process else self._received, None
        if x is None:
            raise RuntimeError("this is not the first stage, so it needs set_input_tensor before each forward.")
        for layer in self.layers.values():
            arguments = (x, visible, is_causal)
            x = tensor_parallel.checkpoint(layer, False, *arguments) if checkpoint else layer(*arguments)
        if not self.post_process:
            return x
        logits = linear_with_grad_accumulation_and_async_allreduce(
            self.norm(x), self.words.weight, None, False, True, self.config.sequence_parallel
        )
        if labels is None:
            return logits.transpose(0, 1)
        return tensor_parallel.vocab_parallel_cross_entropy(logits, labels.t()).t()

    def _embed(self, tokens: Tensor, further_embedding: Tensor | None) -> Tensor:
        x = self.words(tokens.t()) + self.positions[: tokens.shape[1], None]
        if further_embedding is not None:
            x = x + further_embedding
        if self.config.sequence_parallel:
            x = tensor_parallel.scatter_to_sequence_parallel_region(x)
        return _dropout(x, self.config, self.training)


def _own_layers(layers: int) -> range:
    ranks, stage = (
        parallel_state.get_pipeline_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_rank(),
    )
    chunks = parallel_state.get_virtual_pipeline_model_parallel_world_size() if ranks > 1 else None
    if chunks is not None:
        stage += ranks * (parallel_state.get_virtual_pipeline_model_parallel_rank() or 0)
    count = share_of("num_layers", layers, ranks * (chunks or 1), "the number of stages")
    return range(stage * count, (stage + 1) * count)
