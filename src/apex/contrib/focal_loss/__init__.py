"""Sigmoid focal loss. The name `focal_loss` here is the module, which holds the function of the same name."""

from apex.contrib.focal_loss import focal_loss

__all__ = ["focal_loss"]
