"""What a module's parameters tell of it before it has run."""

from collections.abc import Sequence

from torch import nn


def shape_of_linear(module: nn.Module) -> Sequence[int] | None:
    """Of its weight, if it looks like a linear layer."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    is_table = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
    return None if weight is None or is_table or nn.parameter.is_lazy(weight) or weight.dim() != 2 else weight.shape
