"""The optimizers of 2019, whose `step` takes scaled gradients and writes 16-bit copies of the weights.

The sharded optimizers are in `distributed_fused_adam` and `distributed_fused_lamb`.
"""

from apex.contrib.optimizers.fp16_optimizer import FP16_Optimizer
from apex.contrib.optimizers.fused_adam import FusedAdam
from apex.contrib.optimizers.fused_lamb import FusedLAMB
from apex.contrib.optimizers.fused_sgd import FusedSGD

__all__ = ["FP16_Optimizer", "FusedAdam", "FusedLAMB", "FusedSGD"]
