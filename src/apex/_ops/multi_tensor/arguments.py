"""The `tensor_lists` argument of the extension modules."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

Lists = Sequence[Sequence[Tensor]]


def unpack(tensor_lists: Lists, names: str, width: int = 0) -> list[Any]:
    """The lists, checked against their `names`, of which a last one in brackets is optional; padded to `width`."""
    expected = names.split()
    least = len(expected) - expected[-1].startswith("[")
    if not least <= len(tensor_lists) <= len(expected):
        raise RuntimeError(
            f"tensor_lists has {len(tensor_lists)} lists, but it must have these: {', '.join(expected)}."
        )
    return [*tensor_lists, *[None] * (width - len(tensor_lists))]
