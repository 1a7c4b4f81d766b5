"""An optimizer's parameter groups, each with one vector of masters in the place of its parameters."""

from typing import Any

from torch import Tensor, nn

from apex._distributed.flat import flat_views
from apex._mixed_precision.groups import MODEL_OF
from apex._mixed_precision.masters import Masters, widened_flat
from apex.optimizers._wrapper_checkpoint import joined_state


class FlatGroups:
    """The masters are views of those vectors."""

    def __init__(self, optimizer: Any, fp16_groups: list[list[Tensor]]) -> None:
        self.optimizer, self.fp16_groups, self.masters = optimizer, fp16_groups, Masters()
        self._addresses: list[int] = []

    def adopt(self) -> None:
        """Take in new groups, and a model that has moved."""
        groups, state = self.optimizer.param_groups, self.optimizer.state
        for group in groups[len(self.fp16_groups) :]:
            params = list(group["params"])
            flat, joined = nn.Parameter(widened_flat(params)), joined_state([state.get(p, {}) for p in params], params)
            for p in params:
                state.pop(p, None)
            if joined:
                state[flat] = joined
            self.fp16_groups.append(params)
            group["params"] = [flat]
        flats = [group["params"][0] for group in groups]
        for flat, params in zip(flats, self.fp16_groups):
            if params and flat.device != params[0].device:
                flat.data = flat.data.to(params[0].device)
        if (addresses := list(map(Tensor.data_ptr, flats))) != self._addresses:
            views = [view for pair in zip(flats, self.fp16_groups) for view in flat_views(*pair)]
            self.masters.track([p for params in self.fp16_groups for p in params], views)
            self._addresses = addresses
            MODEL_OF.update((flat, None) for flat in flats)

    def __reduce__(self) -> tuple[Any, ...]:
        """`pickle` would part the views from their vectors."""
        return FlatGroups, (self.optimizer, self.fp16_groups)
