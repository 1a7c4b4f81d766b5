"""What the two group batch norms have in common."""

import weakref
from typing import Any

import torch.distributed as dist

from apex._distributed.collectives import has_process_group
from apex.parallel import SyncBatchNorm, create_syncbn_process_group

# For each default group, this rank's group of each size. A communicator takes memory, so all layers share one.
_groups: "weakref.WeakKeyDictionary[Any, dict[int, Any]]" = weakref.WeakKeyDictionary()


class GroupBatchNorm(SyncBatchNorm):
    """Shares its statistics within runs of `group_size` consecutive ranks. Beyond 1, all ranks must construct it."""

    def __init__(self, num_features: int, group_size: int, **options: Any) -> None:
        if group_size < 1:
            raise ValueError(f"the group size is {group_size}, but must be at least 1.")
        super().__init__(num_features, **options)
        self.group_size = group_size
        self._peers()

    def _peers(self) -> Any:
        if self.process_group is None:
            if self.group_size == 1:
                return None
            self.process_group = _shared_group(self.group_size)
        return super()._peers()

    def __getstate__(self) -> dict[str, Any]:
        """A process group cannot be pickled. The loaded layer finds its own when it next trains."""
        return super().__getstate__() | {"process_group": None}


def _shared_group(size: int) -> Any:
    by_size = _groups.setdefault(dist.group.WORLD, {}) if has_process_group() else {}
    if size not in by_size:
        by_size[size] = create_syncbn_process_group(size)
    return by_size[size]
