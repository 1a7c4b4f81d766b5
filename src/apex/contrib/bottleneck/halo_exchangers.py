"""Swapping the edge rows of an image's bands between neighbouring ranks. "Left" is the band with the lower index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._distributed.buckets import Schedule
from apex._distributed.collectives import rank_and_world
from apex._distributed.point_to_point import Transfer
from apex._runtime.precision import autocast_off
from apex._runtime.torch_private import is_in_backward


class HaloExchanger:
    """`ranks` are the group's global ranks in the order of their bands, and `rank_in_group` is the caller's index."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int) -> None:
        if not 0 <= rank_in_group < len(ranks):
            raise AssertionError(f"rank_in_group is {rank_in_group}, but the group has {len(ranks)} ranks.")
        self.ranks, self.rank_in_group, self.group_size = ranks, rank_in_group, len(ranks)
        self.left_zero, self.right_zero = rank_in_group == 0, rank_in_group == len(ranks) - 1
        self.left_rank = -1 if self.left_zero else ranks[rank_in_group - 1]
        self.right_rank = -1 if self.right_zero else ranks[rank_in_group + 1]


class _Exchanger(HaloExchanger):
    def left_right_halo_exchange(
        self,
        left_output_halo: Tensor,
        right_output_halo: Tensor,
        left_input_halo: Tensor | None = None,
        right_input_halo: Tensor | None = None,
    ) -> tuple[Tensor, Tensor] | None:
        """Send the two output halos, and receive the neighbours', or zeros at an end. Collective, without autograd.

        Fills the two input halos if they are given, and otherwise returns new ones.
        """
        left, right = left_output_halo.detach(), right_output_halo.detach()
        if left_input_halo is None and right_input_halo is None:
            return self._exchange(left, right)
        if left_input_halo is None or right_input_halo is None:
            raise ValueError("only one of left_input_halo and right_input_halo is given. Pass both, or neither.")
        for name, given, like in (("left", left_input_halo, right), ("right", right_input_halo, left)):
            if given.shape != like.shape:
                raise RuntimeError(
                    f"{name}_input_halo has shape {tuple(given.shape)}, but receives a halo of {tuple(like.shape)}."
                )
        for given, received in zip((left_input_halo, right_input_halo), self._exchange(left, right)):
            given.detach().copy_(received)
        return None

    def _exchange(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class HaloExchangerNoComm(_Exchanger):
    """For timing only: each side receives this rank's own other side."""

    def _exchange(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return right.clone(), left.clone()


class HaloExchangerSendRecv(_Exchanger):
    """Swaps halos with the two neighbours, by sends and receives on the default process group."""

    comm: dist.ProcessGroup | None = None

    def __init__(self, ranks: Sequence[int], rank_in_group: int) -> None:
        super().__init__(ranks, rank_in_group)
        rank, world = rank_and_world()
        members = range(world) if self.comm is None else dist.get_process_group_ranks(self.comm)
        if len(set(ranks)) != len(ranks) or not all(member in members for member in ranks):
            raise AssertionError(f"ranks is {list(ranks)}, but must be different global ranks out of {list(members)}.")
        if ranks[rank_in_group] != rank:
            raise AssertionError(f"ranks[{rank_in_group}] is {ranks[rank_in_group]}, but the caller is rank {rank}.")

    def _exchange(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        from_left, from_right = torch.zeros_like(right), torch.zeros_like(left)
        sends = [message for message in ((left, self.left_rank), (right, self.right_rank)) if message[1] >= 0]
        receives = [
            message for message in ((from_left, self.left_rank), (from_right, self.right_rank)) if message[1] >= 0
        ]
        if sends:
            Schedule.backward_has_messages |= is_in_backward()
            Transfer(sends, receives, self.comm).wait()
        return from_left, from_right


class HaloExchangerAllGather(HaloExchangerSendRecv):
    """`HaloExchangerSendRecv` on the process group `comm`."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int, comm: dist.ProcessGroup | None) -> None:
        self.comm = comm
        super().__init__(ranks, rank_in_group)


class HaloExchangerPeer(HaloExchangerSendRecv):
    """The same as `HaloExchangerSendRecv`. It takes nothing from `peer_pool`, so the ranks may be on any nodes."""

    def __init__(
        self, ranks: Sequence[int], rank_in_group: int, peer_pool: Any, explicit_nhwc: bool, numSM: int = 0
    ) -> None:
        super().__init__(ranks, rank_in_group)
        self.peer_pool, self.explicit_nhwc, self.numSM = peer_pool, explicit_nhwc, numSM


class HaloPadder:
    """Pads a band with its neighbours' edges, which the exchanger `halo_ex` fetches, or with zeros at an end."""

    def __init__(self, halo_ex: Any) -> None:
        self.halo_ex = halo_ex

    def __call__(self, y: Tensor, half_halo: int, explicit_nhwc: bool, H_split: bool) -> Tensor:
        """A copy of `y` with `half_halo` of each neighbour's rows, or without `H_split` columns. Differentiable."""
        dim = split_axis(y, explicit_nhwc, H_split)
        if not 0 <= half_halo <= (length := y.shape[dim]):
            raise RuntimeError(f"half_halo is {half_halo}, but the band is {length} long.")
        edges = y.narrow(dim, 0, half_halo), y.narrow(dim, length - half_halo, half_halo)
        from_left, from_right = _Exchange.apply(self.halo_ex, *edges) if half_halo else edges
        with autocast_off(y):
            return torch.cat([from_left, y, from_right], dim)

    def wait(self) -> None:
        """Returns at once: the copy is ordered on the current stream like any other result."""


class _Exchange(torch.autograd.Function):
    """A halo's gradient goes back the way that the halo came, so backward is the same exchange."""

    @staticmethod
    def forward(ctx: Any, exchanger: Any, left: Tensor, right: Tensor) -> Any:
        ctx.exchanger = exchanger
        Schedule.backward_has_messages |= any(ctx.needs_input_grad) and getattr(exchanger, "group_size", 2) > 1
        return tuple(exchanger.left_right_halo_exchange(left, right))

    @staticmethod
    def backward(ctx: Any, left: Tensor, right: Tensor) -> Any:
        return None, *_Exchange.apply(ctx.exchanger, left, right)


def split_axis(y: Tensor, explicit_nhwc: bool, H_split: bool) -> int:
    """The dimension of `y` along which the image is cut into bands."""
    if y.dim() != 4:
        raise RuntimeError(
            f"y has shape {tuple(y.shape)}, but must be {'(N, H, W, C)' if explicit_nhwc else '(N, C, H, W)'}."
        )
    return (1 if explicit_nhwc else 2) + (not H_split)
