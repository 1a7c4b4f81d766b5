"""The ways in which an optimizer can keep weights and moments. A new one is a file here, and an entry below."""

import functools
import itertools
from typing import Any

import torch

from apex.optimizers._storage.coded import CODED_MOMENT
from apex.optimizers._storage.dithered import BFLOAT16_MOMENT, STOCHASTIC_WEIGHTS
from apex.optimizers._storage.formats import MomentFormat, WeightFormat
from apex.optimizers._storage.masters import HALVES_WITH_MASTERS, WithMasters
from apex.optimizers._storage.remainders import WITH_REMAINDERS
from apex.optimizers._storage.storage import Storage

__all__ = ["MOMENT_FORMATS", "PLAIN_STORAGE", "WEIGHT_FORMATS", "Storage", "WithMasters", "chosen_storage"]

# By the option that turns each on.
WEIGHT_FORMATS: dict[str, WeightFormat] = {
    "master_weights": HALVES_WITH_MASTERS,
    "store_param_remainders": WITH_REMAINDERS,
    "stochastic_rounding": STOCHASTIC_WEIGHTS,
}
# By the value of `exp_avg_dtype` or `exp_avg_sq_dtype`.
MOMENT_FORMATS: dict[torch.dtype, MomentFormat] = {
    torch.float32: MomentFormat(torch.float32),
    torch.bfloat16: BFLOAT16_MOMENT,
    torch.uint8: CODED_MOMENT,
}
PLAIN_STORAGE = Storage(WeightFormat(), {}, tuple(WEIGHT_FORMATS.values()))
_MOMENT_OPTIONS = {"exp_avg": "exp_avg_dtype", "exp_avg_sq": "exp_avg_sq_dtype"}


def chosen_storage(optimizer: object, has_wide_moments: bool = False) -> Storage:
    """What the options of FusedAdam, FusedLAMB or FusedMuon ask for. They are attributes of the same names."""
    return _storage(tuple(map(vars(optimizer).get, (*WEIGHT_FORMATS, *_MOMENT_OPTIONS.values()))), has_wide_moments)


@functools.cache
def _storage(options: tuple[Any, ...], has_wide_moments: bool) -> Storage:
    ways, dtypes = list(itertools.compress(WEIGHT_FORMATS, options)), options[len(WEIGHT_FORMATS) :]
    for option, dtype in zip(_MOMENT_OPTIONS.values(), dtypes):
        if dtype is not None and dtype not in MOMENT_FORMATS:
            raise ValueError(f"{option} is {dtype}, but it must be {' or '.join(map(str, MOMENT_FORMATS))}.")
    if len(ways) > 1:
        raise ValueError(f"{' and '.join(ways)} are different ways to keep small updates. Choose one.")
    weights, moments = WEIGHT_FORMATS[ways[0]] if ways else PLAIN_STORAGE.weights, list(map(MOMENT_FORMATS.get, dtypes))
    dithered = [column for column, its in enumerate([weights, *moments], 1) if its is not None and its.is_dithered]
    chosen = {name: its for name, its in zip(_MOMENT_OPTIONS, moments) if its is not None}
    if (first := chosen.get("exp_avg")) is not None:  # Muon's has no second moment to be measured by
        chosen["momentum_buffer"] = BFLOAT16_MOMENT if first is CODED_MOMENT else first
    return Storage(weights, chosen, PLAIN_STORAGE.readable, has_wide_moments, tuple(dithered))
