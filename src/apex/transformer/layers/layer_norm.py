"""Layer norms with `sequence_parallel_enabled`, which asks the trainer to sum their gradients over the tensor group."""

from typing import Any

from apex import normalization
from apex.contrib import layer_norm
from apex.normalization.fused_layer_norm import Shape
from apex.transformer._tagged import TaggedModule


class _Marked(TaggedModule):
    def _mark(self, sequence_parallel_enabled: bool) -> None:
        marked: list[Any] = [self, *self.parameters(recurse=False)]
        for item in marked:
            item.sequence_parallel_enabled = sequence_parallel_enabled


class FusedLayerNorm(normalization.FusedLayerNorm, _Marked):
    """`apex.normalization.FusedLayerNorm`, with `sequence_parallel_enabled` on itself and its parameters."""

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        *,
        sequence_parallel_enabled: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, **kwargs)
        self._mark(sequence_parallel_enabled)


class MixedFusedLayerNorm(normalization.MixedFusedLayerNorm, _Marked):
    """`apex.normalization.MixedFusedLayerNorm`, with `sequence_parallel_enabled` on itself and its parameters."""

    def __init__(
        self, normalized_shape: Shape, eps: float = 1e-5, *, sequence_parallel_enabled: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(normalized_shape, eps, **kwargs)
        self._mark(sequence_parallel_enabled)


class FastLayerNorm(layer_norm.FastLayerNorm, _Marked):
    """`apex.contrib.layer_norm.FastLayerNorm`, with `sequence_parallel_enabled` on itself and its parameters."""

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, *, sequence_parallel_enabled: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(hidden_size, eps, **kwargs)
        self._mark(sequence_parallel_enabled)
