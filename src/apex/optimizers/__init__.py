"""Optimizers that update all parameters in one pass over memory."""

from apex.optimizers._muon.sorting import muon_param_groups
from apex.optimizers._to_torch import to_adamw_state_dict
from apex.optimizers.fp16_optimizer import FP16_Optimizer
from apex.optimizers.fused_adagrad import FusedAdagrad
from apex.optimizers.fused_adam import FusedAdam
from apex.optimizers.fused_lamb import FusedLAMB
from apex.optimizers.fused_mixed_precision_lamb import FusedMixedPrecisionLamb
from apex.optimizers.fused_muon import FusedMuon
from apex.optimizers.fused_novograd import FusedNovoGrad
from apex.optimizers.fused_sgd import FusedSGD

__all__ = [
    "FP16_Optimizer",
    "FusedAdagrad",
    "FusedAdam",
    "FusedLAMB",
    "FusedMixedPrecisionLamb",
    "FusedMuon",
    "FusedNovoGrad",
    "FusedSGD",
    "muon_param_groups",
    "to_adamw_state_dict",
]
