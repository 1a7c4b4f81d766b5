"""The transducer (RNN-T): its joint and its loss, on padded or packed cells."""

from apex._ops.transducer.joint import transducer_joint
from apex._ops.transducer.loss import transducer_loss

__all__ = ["transducer_joint", "transducer_loss"]
