"""Fills the padding of a band with its neighbours' edges."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apex.contrib.bottleneck.halo_exchangers import HaloExchangerSendRecv, split_axis


class PeerHaloExchanger1d:
    """Fills a band's padding in place with its neighbours' edges, or with zeros at an end of the group.

    It takes nothing from `peer_pool`, so the ranks may be on any nodes.
    """

    def __init__(self, ranks: Sequence[int], rank_in_group: int, peer_pool: Any, half_halo: int) -> None:
        if half_halo < 0:
            raise ValueError(f"half_halo is {half_halo}, but must not be negative.")
        self._exchanger = HaloExchangerSendRecv(ranks, rank_in_group)
        self.ranks, self.rank_in_group, self.peer_pool, self.half_halo = ranks, rank_in_group, peer_pool, half_halo

    def __call__(
        self, y: Tensor, H_split: bool = True, explicit_nhwc: bool = False, numSM: int = 0, diagnostics: bool = False
    ) -> None:
        """Overwrite the `half_halo` rows (without `H_split`, columns) at each end of `y`. Collective; no autograd."""
        dim, halo = split_axis(y, explicit_nhwc, H_split), self.half_halo
        if (length := y.shape[dim]) < 3 * halo:
            raise RuntimeError(
                f"y has {length} entries along dimension {dim}, but two paddings and an edge of {halo} need {3 * halo}."
            )
        if halo:
            starts = (halo, length - 2 * halo, 0, length - halo)
            self._exchanger.left_right_halo_exchange(*(y.detach().narrow(dim, start, halo) for start in starts))
