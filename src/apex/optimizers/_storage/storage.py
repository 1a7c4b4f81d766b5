"""An optimizer's formats together."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._runtime.precision import compute_dtype
from apex.optimizers._batches import Rows
from apex.optimizers._storage import coded
from apex.optimizers._storage.formats import MomentFormat, WeightFormat


class Storage(NamedTuple):
    weights: WeightFormat
    moments: Mapping[str, MomentFormat]  # those that were chosen, by the name of the state
    readable: tuple[WeightFormat, ...]  # whose checkpoints it takes
    has_wide_moments: bool = False  # whether the others are float32 even for plain 16-bit weights
    dithered: tuple[int, ...] = ()  # which of the lists (gradients, weights, exp_avg, exp_avg_sq) are rounded at random

    def new(self, parameter: Tensor, name: str) -> Tensor:
        if name == self.weights.key:
            return self.weights.new(parameter)
        if name == coded.HEADERS:
            return coded.new_headers(parameter)
        return (self.moments.get(name) or MomentFormat(self._usual_dtype(parameter))).new(parameter)

    def find_moments(self, rows: Rows, state: Any, names: Sequence[str | None]) -> None:
        is_coded = self._is_coded(names)
        rows.find_state(state, (*names, coded.HEADERS) if is_coded else names, self.new)
        rows.headers = rows.moments.pop() if is_coded else None

    def arrange(self, rows: Rows, early: Mapping[Tensor, Tensor]) -> None:
        """For a weight format with a `key`: give the rule its weights and copies. Some may be made `early`."""

        def new(parameter: Tensor, key: str) -> Tensor:
            return early[parameter].to(parameter.device) if parameter in early else self.new(parameter, key)

        extras = rows.find_extras(self.weights.key or "", self.weights.dtypes, new)
        if any(extra is not None for extra in extras):
            self.weights.arrange(rows, extras)

    def loaded_moments(self, parameter: Tensor, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From their values. Unless a format was chosen, none is rounded below float32."""
        dtype, moments = self._usual_dtype(parameter), {}
        for name, value in saved.items():
            usual = MomentFormat(dtype if value.dtype == dtype else torch.promote_types(dtype, torch.float32))
            moments[name] = self.moments.get(name, usual).loaded(parameter, value)
        return moments | coded.encoded(moments, self.moments) if self._is_coded(moments) else moments

    def loaded_extra(self, parameter: Tensor, saved: dict[str, Any], master: Tensor | None) -> dict[str, Tensor]:
        """The weight format's entry for a parameter's state: from its own, from a `master` or from another format's."""
        own = self.weights
        if own.key is None or parameter.dtype not in own.dtypes:
            return {}
        if own.key in saved:
            return {own.key: own.loaded(parameter, saved[own.key])}
        for other in self.readable:
            if master is None and other.key in saved:
                master = other.to_master(parameter, saved[other.key])
        return {} if master is None else {own.key: own.from_master(parameter, master)}

    def _is_coded(self, names: Iterable[Any]) -> bool:
        return bool(self.moments) and coded.CODED_MOMENT in map(self.moments.get, names)

    def _usual_dtype(self, parameter: Tensor) -> torch.dtype:
        is_wide = self.has_wide_moments or parameter.dtype in self.weights.dtypes
        return compute_dtype(parameter) if is_wide else parameter.dtype
