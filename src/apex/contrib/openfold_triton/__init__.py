"""OpenFold's layer norm and attention. Its optimizer is in `fused_adam_swa`."""

from apex.contrib.openfold_triton.layer_norm import LayerNormSmallShapeOptImpl
from apex.contrib.openfold_triton.mha import AttnBiasJIT, AttnNoBiasJIT, AttnTri, CanSchTriMHA

__all__ = [
    "AttnBiasJIT",
    "AttnNoBiasJIT",
    "AttnTri",
    "CanSchTriMHA",
    "LayerNormSmallShapeOptImpl",
    "sync_triton_auto_tune_cache_across_gpus",
]

_tuneable_triton_kernels: dict[str, object] = {}  # callers fill the cache of each; none of ours is autotuned


def sync_triton_auto_tune_cache_across_gpus(strict: bool = True, verbose: bool = False) -> None:
    """Has nothing to do: launch settings follow from shapes, so every rank already has the same ones."""
