"""Makes the process groups of a topology, and keeps this rank's place in each. `parallel_state` is its interface."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch.distributed as dist

from apex._distributed.collectives import new_group
from apex.transformer._topology import AXES, Topology


@dataclass(frozen=True)
class Membership:
    """A group that this rank is in, the global ranks of its members, and this rank's index among them."""

    group: dist.ProcessGroup
    ranks: list[int]
    index: int


def make_groups(
    topology: Topology, with_amax: bool, default_backend: str | None, p2p_backend: str | None
) -> dict[str, Membership]:
    """This rank's groups, by kind. Collective: every rank makes every group, in the same order."""
    rank, memberships = dist.get_rank(), {}
    for kind in (*AXES, *topology.stage_sets()):
        if kind == "amax reduction" and not with_amax:
            continue
        backend = p2p_backend if kind == "pipeline" or kind not in AXES else default_backend
        for ranks in topology.groups(kind):
            group = new_group(ranks, backend)
            if rank in ranks:
                memberships[kind] = Membership(group, ranks, ranks.index(rank))
    return memberships


@dataclass
class State:
    """All that a rank knows of its place. It is empty before initialization."""

    memberships: dict[str, Membership] = field(default_factory=dict)
    # What the setters have put in place of a group's size and of this rank's index in it.
    sizes: dict[str, int | None] = field(default_factory=dict)
    indices: dict[str, int | None] = field(default_factory=dict)
    virtual_size: int | None = None
    virtual_rank: int | None = None
    split: int | None = None

    def is_member(self, kind: str) -> bool:
        if not self.memberships:
            raise AssertionError(f"there is no {kind} group yet. Call parallel_state.initialize_model_parallel first.")
        return kind in self.memberships

    def membership(self, kind: str) -> Membership:
        if not self.is_member(kind):
            fix = "Initialize with use_fp8_=True." if kind == "amax reduction" else "Ask is_rank_in_..._group first."
            raise AssertionError(f"this rank is in no {kind} group. {fix}")
        return self.memberships[kind]

    def size(self, kind: str) -> int:
        size = self.sizes.get(kind)
        return len(self.membership(kind).ranks) if size is None else size

    def index(self, kind: str) -> int:
        index = self.indices.get(kind)
        return self.membership(kind).index if index is None else index
