"""Every operation. The doctor, the offline tier and the generic tests run the `example` of each."""

from apex._ops.cross_entropy import cross_entropy
from apex._ops.focal_loss import focal_loss
from apex._ops.group_norm.operation import GROUP_NORM
from apex._ops.head.operations import HEAD_LOSS, HEAD_ROWS
from apex._ops.rope.function import ROPE
from apex._ops.row_norm.operation import ROW_NORM
from apex._ops.scaled_softmax import scaled_softmax
from apex._runtime.operation import Operation

OPERATIONS: tuple[Operation, ...] = (
    cross_entropy,
    focal_loss,
    GROUP_NORM,
    HEAD_LOSS,
    HEAD_ROWS,
    ROPE,
    ROW_NORM,
    scaled_softmax,
)
