import torch

from apex.contrib.focal_loss.focal_loss import focal_loss

WIDE = ["elementwise.focal_loss._focal_loss"]


def run():
    focal_loss(torch.empty(8192, 80), torch.zeros(8192, dtype=torch.int64), torch.ones(1), 80, 0.25, 2.0)
    logits = torch.empty(101, 91, dtype=torch.float16, requires_grad=True)
    focal_loss(logits, torch.zeros(101, dtype=torch.int64), torch.ones(1), 90, 0.25, 2.0).backward()
