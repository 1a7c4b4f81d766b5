"""Apex's extension for rotary embedding: `apex.transformer.functional.fused_rope` without autograd."""

from torch import Tensor

from apex._ops.rope import image, packed, rope, sequences


def forward(input: Tensor, freqs: Tensor, transpose_output: bool) -> Tensor:
    """Rotates (s, b, h, d) by the angles `freqs`. With `transpose_output`, the result is batch-first in memory."""
    return rope(input.detach(), sequences(input, freqs, None, transpose_output))


def backward(grad_output: Tensor, freqs: Tensor, transpose_output: bool) -> Tensor:
    """The gradient of `forward`'s input."""
    return rope(grad_output.detach(), sequences(grad_output, freqs, None, transpose_output), adjoint=True)


def forward_cached(input: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool) -> Tensor:
    """`forward`, given the angles' cosines and sines."""
    return rope(input.detach(), sequences(input, cos, sin, transpose_output))


def backward_cached(grad_output: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool) -> Tensor:
    """The gradient of `forward_cached`'s input."""
    return rope(grad_output.detach(), sequences(grad_output, cos, sin, transpose_output), adjoint=True)


def forward_thd(input: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """`forward` on packed (tokens, h, d), whose sequences begin at `cu_seqlens`."""
    return rope(input.detach(), packed(input, cu_seqlens, freqs))


def backward_thd(grad_output: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """The gradient of `forward_thd`'s input."""
    return rope(grad_output.detach(), packed(grad_output, cu_seqlens, freqs), adjoint=True)


def forward_2d(input: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Tensor:
    """Takes (b, img_h, img_w, h, d) and returns (b, img_h·img_w, h, d), as `backward_2d` does."""
    return _rotate_image(input, (cos_h, sin_h, cos_w, sin_w), adjoint=False)


def backward_2d(grad_output: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Tensor:
    """The gradient of `forward_2d`'s input."""
    return _rotate_image(grad_output, (cos_h, sin_h, cos_w, sin_w), adjoint=True)


def _rotate_image(x: Tensor, tables: tuple[Tensor, Tensor, Tensor, Tensor], adjoint: bool) -> Tensor:
    if x.dim() != 5:
        raise RuntimeError(f"the input has shape {tuple(x.shape)}, but must be (batch, img_h, img_w, heads, features).")
    tokens = x.detach().flatten(1, 2)
    return rope(tokens, image(tokens, x.shape[1], x.shape[2], *tables), adjoint)
