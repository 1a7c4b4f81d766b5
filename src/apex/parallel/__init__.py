"""Tools for training with large batches."""

from apex.parallel import LARC  # the module: callers write `apex.parallel.LARC.LARC`

__all__ = ["LARC"]
