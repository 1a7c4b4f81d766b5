"""Rotary position embedding: `rope(x, layout)`, with a layout made and checked by `sequences`, `packed` or `image`."""

from apex._ops.rope.function import backward_from_context, forward_into_context, rope
from apex._ops.rope.layouts import Layout, image, packed, sequences

__all__ = ["Layout", "backward_from_context", "forward_into_context", "image", "packed", "rope", "sequences"]
