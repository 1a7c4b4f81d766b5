"""Rotary position embedding of queries and keys."""

import torch
from torch import Tensor

from apex._ops.rotary.operation import ROTARY
from apex._ops.rotary.settings import check_eps, check_heads, check_heads_dim


def rotary_embedding(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    heads_dim: int = 1,
    norm: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    zero_centered: bool = False,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Turns q and k by the tables of their positions (Su et al., arXiv 2104.09864), after an optional norm.

        x = x / sqrt(mean(x²) + eps) * gain                        with `norm` or a weight, over each head
        y = cat(x[..., :r] * cos + rotate(x[..., :r]) * sin, x[..., r:])

    `rotate` makes (-x2, x1) of the halves (x1, x2) or, if `interleaved`, of each two neighbours. The gain is the
    weight, or 1 + weight if `zero_centered`. The maths is in float32, and rounded once.

    q is (batch, heads, seq, d), or (batch, seq, heads, d) with `heads_dim=2`. k may have other heads, or be None.
    The tables are (seq, r) or (batch or 1, seq, r), or the latter unsqueezed at `heads_dim`. Both results have q's
    dtype or `output_dtype`, and each has its input's order in memory.
    """
    q, k = ROTARY.outputs(
        (q, k, q_weight, k_weight, cos, sin, interleaved, heads_dim, norm, eps, zero_centered, output_dtype)
    )
    return q, k


class RotaryEmbedding(torch.nn.Module):
    """`rotary_embedding`, in which pair i of a head turns by position · base^(−2i / rotary_dim).

    With `norm` it has the parameters `q_weight` and `k_weight`. It keeps no frequencies and no tables, so a cast
    cannot round them, and none can go stale.
    """

    def __init__(
        self,
        head_dim: int,
        base: float = 10000.0,
        *,
        rotary_dim: int | None = None,
        interleaved: bool = False,
        heads_dim: int = 1,
        norm: bool = False,
        eps: float = 1e-6,
        zero_centered: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        rotary_dim = head_dim if rotary_dim is None else rotary_dim
        if not isinstance(rotary_dim, int) or rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
            raise ValueError(f"rotary_dim is {rotary_dim}, but must be an even integer from 2 to head_dim={head_dim}.")
        if not base > 0:
            raise ValueError(f"base is {base}, but must be positive.")
        check_heads_dim(heads_dim)
        check_eps(eps)
        self.head_dim, self.base, self.rotary_dim, self.interleaved = head_dim, float(base), rotary_dim, interleaved
        self.heads_dim, self.norm, self.eps, self.zero_centered = heads_dim, norm, eps, zero_centered
        self.q_weight, self.k_weight = (
            torch.nn.Parameter(torch.empty(head_dim, device=device, dtype=dtype)) if norm else None for _ in range(2)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the norms' gains, if there are any, to 1."""
        for weight in self.q_weight, self.k_weight:
            if weight is not None:
                torch.nn.init.constant_(weight, 0.0 if self.zero_centered else 1.0)

    def tables(self, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin in float32, of shape (*position_ids.shape, rotary_dim)."""
        exponents = torch.arange(0, self.rotary_dim, 2, dtype=torch.float32, device=position_ids.device)
        frequencies = (self.base ** (exponents / self.rotary_dim)).reciprocal()
        frequencies = torch.stack((frequencies, frequencies), 1 if self.interleaved else 0).flatten()
        angles = position_ids.float()[..., None] * frequencies
        return angles.cos(), angles.sin()

    def forward(self, q: Tensor, k: Tensor | None, position_ids: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """`position_ids` is (seq,) or (batch or 1, seq). By default, positions count from 0."""
        if not torch.jit.is_tracing():  # sizes are tensors there
            self._check(q, position_ids)
        if position_ids is None:
            position_ids = torch.arange(q.shape[3 - self.heads_dim], dtype=torch.float32, device=q.device)
        return rotary_embedding(
            q,
            k,
            *self.tables(position_ids),
            interleaved=self.interleaved,
            heads_dim=self.heads_dim,
            q_weight=self.q_weight,
            k_weight=None if k is None else self.k_weight,
            eps=self.eps,
            zero_centered=self.zero_centered,
        )

    def extra_repr(self) -> str:
        names = ("rotary_dim", "interleaved", "heads_dim", "norm", *(("eps", "zero_centered") if self.norm else ()))
        return ", ".join([f"{self.head_dim}, base={self.base}", *[f"{name}={getattr(self, name)}" for name in names]])

    def _check(self, q: Tensor, position_ids: Tensor | None) -> None:
        check_heads(q, self.heads_dim)
        if q.shape[3] != self.head_dim:
            raise ValueError(f"q has shape {tuple(q.shape)}, but head_dim is {self.head_dim}.")
        if position_ids is None:
            return
        batch, length = q.shape[0], q.shape[3 - self.heads_dim]
        if all(position_ids.shape != shape for shape in ((length,), (batch, length), (1, length))):
            raise ValueError(
                f"position_ids has shape {tuple(position_ids.shape)}, but must be ({length},) or "
                f"({batch} or 1, {length}) for q of shape {tuple(q.shape)} and heads_dim={self.heads_dim}."
            )
        if position_ids.device != q.device:
            raise ValueError(f"position_ids is on {position_ids.device}, but q is on {q.device}. Move one of them.")
