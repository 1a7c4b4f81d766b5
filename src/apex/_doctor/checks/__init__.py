"""Self-checks of what is not in the catalogue. Each module has `CHECKS`, which maps a family to a function.

The function runs the family on a device, on small float32 input, and returns pairs: ours, and plain PyTorch's.
A module may also name, in `PYTORCH_ONLY`, families that have no kernel of their own.
"""

from torch import Tensor

Pairs = list[tuple[Tensor, Tensor]]
