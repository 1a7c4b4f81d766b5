"""Every operation. The doctor, the offline tier and the generic tests run the `example` of each."""

from apex._ops.attention.packed_flash import PACKED_ATTENTION
from apex._ops.batch_norm.operation import BATCH_NORM
from apex._ops.cross_entropy import cross_entropy
from apex._ops.dense.operation import DENSE_LAYER
from apex._ops.float8.operations import FLOAT8_LINEARS, FLOAT8_MLP
from apex._ops.focal_loss import focal_loss
from apex._ops.group_norm.operation import GROUP_NORM
from apex._ops.head.operations import HEAD_LOSS, HEAD_ROWS
from apex._ops.mlp import MLP
from apex._ops.projections import PROJECTIONS
from apex._ops.rope.function import ROPE
from apex._ops.rotary.operation import ROTARY
from apex._ops.row_norm.add import ADD_ROW_NORM
from apex._ops.row_norm.gated import GATED_ROW_NORM
from apex._ops.row_norm.operation import ROW_NORM
from apex._ops.scaled_softmax import scaled_softmax
from apex._ops.transducer.joint import TRANSDUCER_JOINT
from apex._ops.transducer.loss import TRANSDUCER_LOSS
from apex._runtime.operation import Operation

OPERATIONS: tuple[Operation, ...] = (
    BATCH_NORM,
    cross_entropy,
    DENSE_LAYER,
    FLOAT8_LINEARS,
    FLOAT8_MLP,
    focal_loss,
    GROUP_NORM,
    HEAD_LOSS,
    HEAD_ROWS,
    MLP,
    PACKED_ATTENTION,
    PROJECTIONS,
    ROPE,
    ROTARY,
    ROW_NORM,
    ADD_ROW_NORM,
    GATED_ROW_NORM,
    scaled_softmax,
    TRANSDUCER_JOINT,
    TRANSDUCER_LOSS,
)
