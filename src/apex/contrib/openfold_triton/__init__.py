"""OpenFold's layer norm."""

from apex.contrib.openfold_triton.layer_norm import LayerNormSmallShapeOptImpl

__all__ = ["LayerNormSmallShapeOptImpl", "sync_triton_auto_tune_cache_across_gpus"]


def sync_triton_auto_tune_cache_across_gpus(strict: bool = True, verbose: bool = False) -> None:
    """Has nothing to do: launch settings follow from shapes, so every rank already has the same ones."""
