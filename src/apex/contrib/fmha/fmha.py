"""Non-causal self-attention over packed sequences, with no projections."""

from typing import Any

from torch import Tensor, nn

from apex._ops.attention import check_dropout, packed_attention

__all__ = ["FMHA", "FMHAFun"]


class FMHAFun:
    """Called like an autograd Function. It is not one, because its derivative is that of the operators it calls."""

    @staticmethod
    def apply(
        qkv: Tensor, cu_seqlens: Tensor, p_dropout: float, max_s: int, is_training: bool, zero_tensors: bool = False
    ) -> Tensor:
        """(total, heads, d) from `qkv` (total, 3, heads, d), in its dtype.

        Sequence b is rows cu_seqlens[b] to cu_seqlens[b + 1] − 1, and `max_s` is an upper bound on the lengths.
        Later rows of the output and of the gradient are 0, whatever `zero_tensors` is.
        """
        return packed_attention(qkv, cu_seqlens, p_dropout if is_training else 0.0, max_s)


class FMHA(nn.Module):
    """`FMHAFun` with the sizes and the dropout of a BERT `config`. It has no parameters."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.p_dropout = config.attention_probs_dropout_prob
        self.h = config.num_attention_heads
        self.hidden_size = config.hidden_size
        if self.h < 1 or self.hidden_size % self.h:
            raise AssertionError(
                f"num_attention_heads is {self.h}, but it must divide hidden_size, {self.hidden_size}."
            )
        check_dropout("attention_probs_dropout_prob", self.p_dropout)
        self.d = self.hidden_size // self.h

    def forward(
        self, qkv: Tensor, cu_seqlens: Tensor, max_s: int, is_training: bool = True, zero_tensors: bool = False
    ) -> Tensor:
        """(total, hidden_size) from anything that can be viewed as (total, 3, h, d)."""
        total = qkv.numel() // (3 * self.hidden_size)
        if qkv.numel() % (3 * self.hidden_size):
            raise RuntimeError(f"qkv has shape {tuple(qkv.shape)}, but it needs (total, {3 * self.hidden_size}).")
        qkv = qkv.reshape(total, 3, self.h, self.d)
        return FMHAFun.apply(qkv, cu_seqlens, self.p_dropout, max_s, is_training, zero_tensors).flatten(1)
