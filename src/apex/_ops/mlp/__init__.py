"""A transformer's MLP, plain or gated, as one operation."""

from apex._ops.mlp.checks import check_activation
from apex._ops.mlp.operation import MLP
from apex._ops.mlp.twin import hidden_of

__all__ = ["MLP", "check_activation", "hidden_of"]
