"""Reapex: mixed precision, fused optimizers and fused layers for PyTorch, under NVIDIA Apex's import paths."""

__version__ = "1.0"
