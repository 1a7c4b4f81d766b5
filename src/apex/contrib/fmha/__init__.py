"""Self-attention over sequences of different lengths, packed end to end."""

from apex.contrib.fmha.fmha import FMHA, FMHAFun

__all__ = ["FMHA", "FMHAFun"]
