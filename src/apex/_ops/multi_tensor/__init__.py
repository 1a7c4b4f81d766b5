"""The multi-tensor engine: one elementwise rule, with optional reductions, over lists of tensors of any kind."""

from apex._ops.multi_tensor.engine import TensorLists
from apex._ops.multi_tensor.rule import Columns, Measures, Outcome, Rule, Scalar

__all__ = ["Columns", "Measures", "Outcome", "Rule", "Scalar", "TensorLists"]
