import torch

from apex.contrib.focal_loss.focal_loss import focal_loss

WIDE = ["elementwise.focal_loss._focal_loss"]


def run():
    for classes, real, dtype in [(264, 264, torch.float16), (91, 90, torch.bfloat16)]:
        logits = torch.empty(101, classes, dtype=dtype, requires_grad=True)
        focal_loss(logits, torch.zeros(101, dtype=torch.int64), torch.ones(1), real, 0.25, 2.0).backward()
