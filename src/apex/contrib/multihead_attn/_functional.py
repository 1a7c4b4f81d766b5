"""What the six attention functions share: their one mask, and the checks of weights that the caller owns."""

from collections.abc import Sequence

from torch import Tensor

from apex._ops.attention import Mask, check_dropout
from apex.contrib.multihead_attn._block import Norm, Projection, attention_block


def attention(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    query: Tensor,
    key: Tensor | None,
    projections: Sequence[Projection],
    mask: Mask,
    dropout_prob: float,
    scale: float | None = None,
    norm: Norm | None = None,
) -> Tensor:
    """`attention_block`. The mask is (queries, keys) with `use_time_mask`, and (batch, keys) without."""
    width = query.shape[-1]
    if not 0 < heads <= width or width % heads:
        raise RuntimeError(f"heads is {heads}, but it must divide the {width} features of query.")
    check_dropout("dropout_prob", dropout_prob)
    for weight, bias, parts in projections:
        for name, tensor, shape in ("weight", weight, (parts * width, width)), ("bias", bias, (parts * width,)):
            if tensor is not None and tensor.shape != shape:
                raise RuntimeError(
                    f"a {name} has shape {tuple(tensor.shape)}, but with {width} features in query it needs {shape}."
                )
    padding, time = (Mask(), mask) if use_time_mask else (mask, Mask())
    scale = (width // heads) ** -0.5 if scale is None else float(scale)
    dropout = float(dropout_prob) if is_training else 0.0
    return attention_block(query, key, projections, norm, heads, scale, padding, time, dropout)
