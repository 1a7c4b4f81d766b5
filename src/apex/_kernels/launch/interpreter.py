"""Mends Triton's interpreter. Compiled kernels never come here."""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def keep_masks_boolean() -> None:
    """It broadcasts a comparison of scalars in the dtype of its operands, and from 3.9 refuses such a mask."""
    splat = InterpreterBuilder.create_splat

    def splat_as_stored(builder: InterpreterBuilder, shape: object, scalar: TensorHandle) -> TensorHandle:
        return splat(builder, shape, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == np.bool_ else scalar)

    InterpreterBuilder.create_splat = splat_as_stored
