"""Group norm with an optional SiLU, and instance norm, which is group norm with one channel to a group."""

from apex._ops.group_norm.function import group_norm, instance_norm
from apex._ops.group_norm.twin import group_norm_torch, instance_norm_torch

__all__ = ["group_norm", "group_norm_torch", "instance_norm", "instance_norm_torch"]
