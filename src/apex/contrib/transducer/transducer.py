"""`TransducerJoint` and `TransducerLoss`, after Graves, "Sequence Transduction with Recurrent Neural Networks" (2012).

Cell (b, t, u) is valid if utterance b has a frame t and a prediction step u. A packed tensor has just the valid cells
as its rows, and `batch_offset[b]` is the row after utterance b's last.
"""

import torch
from torch import Tensor

from apex._ops.transducer import transducer_joint, transducer_loss


class TransducerJoint(torch.nn.Module):
    """h[b, t, u] = f[b, t] + g[b, u], then ReLU if `relu`, then dropout if `dropout` and in training mode.

    With `probe_mask`, `mask_probe` collects a uint8 mask of the values that passed. `opt` and `fwd_tile_size` change
    nothing.
    """

    def __init__(
        self,
        pack_output: bool = False,
        relu: bool = False,
        dropout: bool = False,
        opt: int = 1,
        fwd_tile_size: int = 4,
        dropout_prob: float = 0,
        probe_mask: bool = False,
    ) -> None:
        super().__init__()
        self.pack_output = pack_output
        self.relu = relu
        self.dropout = dropout
        self.opt = opt
        self.fwd_tile_size = fwd_tile_size
        self.dropout_prob = dropout_prob
        self.mask_probe: list[Tensor] | None = [] if probe_mask and (relu or dropout) else None

    def forward(
        self,
        f: Tensor,
        g: Tensor,
        f_len: Tensor,
        g_len: Tensor,
        batch_offset: Tensor | None = None,
        packed_batch: int = 0,
    ) -> Tensor:
        """f is (B, T, H) and g (B, U, H). Returns (B, T, U, H) with −1 in invalid cells, or (`packed_batch`, H)."""
        if not self.pack_output:
            batch_offset, packed_batch = None, 0
        elif batch_offset is None or not packed_batch or packed_batch < 0:
            raise RuntimeError(
                "pack_output needs batch_offset = cumsum(f_len * g_len) and packed_batch = int(batch_offset[-1])."
            )
        dropout = float(self.dropout_prob) if self.dropout and self.training else None
        h, mask = transducer_joint(f, g, f_len, g_len, batch_offset, int(packed_batch), bool(self.relu), dropout)
        if self.mask_probe is not None and mask is not None:
            self.mask_probe.append(mask)
        return h


class TransducerLoss(torch.nn.Module):
    """Minus the log-probability of each transcript, summed over its alignments, from raw logits.

    `fuse_softmax_backward` and `opt` change nothing.
    """

    def __init__(self, fuse_softmax_backward: bool = True, opt: int = 1, packed_input: bool = False) -> None:
        super().__init__()
        self.fuse_softmax_backward = fuse_softmax_backward
        self.opt = opt
        self.packed_input = packed_input

    def forward(
        self,
        x: Tensor,
        label: Tensor,
        f_len: Tensor,
        y_len: Tensor,
        blank_idx: int,
        batch_offset: Tensor | None = None,
        max_f_len: int | None = None,
        debug_list: list[Tensor] | None = None,
    ) -> Tensor:
        """x is (B, T, U, V) or packed, and `label` (B, U − 1). Returns (B,). An empty `debug_list` gets α and β."""
        if not self.packed_input:
            batch_offset = max_f_len = None
        elif batch_offset is None or max_f_len is None:
            raise RuntimeError(
                "packed_input needs batch_offset = cumsum(f_len * (y_len + 1)) and max_f_len = int(f_len.max())."
            )
        else:
            max_f_len = int(max_f_len)
        losses, alphas, betas = transducer_loss(x, label, f_len, y_len, blank_idx, batch_offset, max_f_len)
        if debug_list is not None and not debug_list:
            debug_list += [alphas.detach(), betas.detach()]
        return losses
