"""Importable, because MONAI takes that to mean that `apex.normalization.InstanceNorm3dNVFuser` works."""
