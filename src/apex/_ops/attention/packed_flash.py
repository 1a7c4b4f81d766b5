"""Attention over packed sequences as an operation: flash attention, with our kernels around it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.attention.batched import aligned
from apex._ops.attention.packed_twin import Engine, attend_by_offsets, used_rows, vet_offsets
from apex._runtime.gate import PLAIN_TYPES
from apex._runtime.operation import Operation, Results
from apex._runtime.torch_private import constant_when_compiled, is_plain_eager
from apex._runtime.torch_private import operators as private_operators


class PackedAttention(Operation):
    """From (qkv, offsets, longest, dropout, scale), with heads of a multiple of 8 on a GPU.

    The kernels spare flash attention the twin's extra passes over qkv and the output.
    """

    name, tensors, is_random = "packed_attention", 2, True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        heads, total = x.unflatten(1, (-1, 8)), x.shape[0]
        offsets = torch.arange(3, dtype=torch.int32, device=x.device) * total // 2
        return torch.stack((heads, heads.flip(0), heads.flip(1)), 1), offsets, total, 0.0, 0.25

    def check(self, qkv: Tensor, offsets: Tensor, longest: int, dropout: float, scale: float, *_: Any) -> Any:
        """`packed_attention` has made the checks. The rest only joins the signature."""
        return longest, dropout, scale

    def suits_kernels(self, *arguments: Any) -> bool:
        qkv, _, _, dropout, _ = arguments
        if is_plain_eager():
            return _engine(qkv, dropout) == "flash"
        if qkv.shape[3] > 256 or torch.version.hip:  # AMD's results have other shapes
            return False
        return _has_flash(qkv.device, qkv.dtype, 128 if qkv.shape[3] <= 128 else 256)

    def kept(self, tensors: Sequence[Any], results: Results, options: tuple[Any, ...]) -> Results:
        return tensors[0], *results

    def twin(self, qkv: Tensor, offsets: Tensor, longest: int, dropout: float, scale: float) -> Tensor:
        engine = _engine(qkv, dropout) if is_plain_eager() and type(qkv) in PLAIN_TYPES else "padded"
        return attend_by_offsets(qkv, offsets, longest, dropout, scale, engine)

    def forward(self, qkv: Tensor, given: Tensor, longest: int, dropout: float, scale: float) -> Results:
        """The output, offsets that are safe to follow, each row's log Σ exp and, with dropout, its random state."""
        import apex._kernels.elementwise.packed_rows as kernels

        offsets, filler = kernels.vet_offsets(given, qkv.shape[0], longest)
        out, *others = _flash_forward(qkv, offsets, longest, dropout, scale)
        kernels.fill_surplus(out, offsets, filler)
        return out, offsets, *others

    def forward_twin(self, *arguments: Any) -> Results:
        """Like `backward_twin`, this needs flash attention."""
        qkv, given, longest, dropout, scale = arguments
        offsets, filler = vet_offsets(given, qkv.shape[0], longest)
        out, *others = _flash_forward(qkv, offsets, longest, dropout, scale)
        return torch.where(used_rows(qkv, offsets), out, filler.to(out.dtype)), offsets, *others

    def forward_shapes(self, qkv: Tensor, given: Tensor, longest: int, dropout: float, scale: float) -> Results:
        total, _, heads, head_dim = qkv.shape
        return (
            qkv.new_empty((total, heads, head_dim)),
            given.new_empty(given.shape, dtype=torch.int32),
            qkv.new_empty((heads, total), dtype=torch.float32),
            *(_empty_random_state(qkv) if dropout else (None, None)),
        )

    def backward(
        self,
        grad: Tensor,
        qkv: Tensor,
        out: Tensor,
        offsets: Tensor,
        lse: Tensor,
        seed: Tensor | None,
        position: Tensor | None,
        longest: int,
        dropout: float,
        scale: float,
    ) -> Results:
        import apex._kernels.elementwise.packed_rows as kernels

        parts = _flash_backward(
            aligned(grad.contiguous()), qkv, out, offsets, lse, seed, position, longest, dropout, scale
        )
        return (kernels.pack_gradients(parts, offsets),)

    def backward_shapes(self, grad: Tensor, qkv: Tensor, *_: Any) -> Results:
        return (qkv.new_empty(qkv.shape),)

    def backward_twin(self, grad: Tensor, qkv: Tensor, out: Tensor, offsets: Tensor, *others: Any) -> Results:
        """Only flash attention can repeat its dropout. Differentiating this raises, as it does in PyTorch."""
        parts = _flash_backward(grad.clone(memory_format=torch.contiguous_format), qkv, out, offsets, *others)
        return (torch.where(used_rows(qkv, offsets)[..., None], torch.stack(parts, 1), 0),)


PACKED_ATTENTION = PackedAttention()


def _flash_forward(qkv: Tensor, offsets: Tensor, longest: int, dropout: float, scale: float) -> Any:
    q, k, v = aligned(qkv.contiguous()).unbind(1)
    out, lse, *random = private_operators.packed_flash_forward(q, k, v, offsets, longest, dropout, scale)
    return out.contiguous(), lse, *(random if dropout else (None, None))


def _flash_backward(grad: Tensor, qkv: Tensor, out: Tensor, offsets: Tensor, lse: Tensor, *others: Any) -> Any:
    seed, position, longest, dropout, scale = others
    results = [out, lse, *((seed, position) if dropout else _empty_random_state(qkv))]
    return private_operators.packed_flash_backward(
        grad, aligned(qkv.contiguous()), results, offsets, longest, dropout, scale
    )


def _empty_random_state(qkv: Tensor) -> tuple[Tensor, Tensor]:
    return qkv.new_empty(2, dtype=torch.uint64), qkv.new_empty((), dtype=torch.uint64)


def _engine(qkv: Tensor, dropout: float) -> Engine:
    """Asks PyTorch which kernels this GPU has for these heads, as if the rows were one sequence."""
    if not qkv.is_cuda:
        return "padded"
    q = qkv[:, 0].transpose(0, 1)[None]
    cuda: Any = torch.backends.cuda
    parameters = cuda.SDPAParams(q, q, q, None, dropout, False, False)
    if private_operators.HAS_PACKED_FLASH and cuda.can_use_flash_attention(parameters):
        return "flash"
    if private_operators.HAS_PACKED_EFFICIENT and not dropout and cuda.can_use_efficient_attention(parameters):
        return "efficient"
    return "padded"


@constant_when_compiled
def _has_flash(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """For heads of up to this size, with gradients and with dropout or without. Some GPUs lack a size in between."""
    sizes = range(8, head_dim + 1, 8)
    samples = [torch.empty((2, 3, 1, size), dtype=dtype, device=device, requires_grad=True) for size in sizes]
    return all(_engine(qkv, dropout) == "flash" for qkv in samples for dropout in (0.0, 0.5))
