"""The multi-tensor engine: one elementwise rule, with optional reductions, over lists of tensors of any kind."""

from apex._ops.multi_tensor.engine import TensorLists
from apex._ops.multi_tensor.plan import AT_ONCE, Plan
from apex._ops.multi_tensor.rule import Columns, Measures, Outcome, Rule, Scalar, Work, beside

__all__ = ["AT_ONCE", "Columns", "Measures", "Outcome", "Plan", "Rule", "Scalar", "TensorLists", "Work", "beside"]
