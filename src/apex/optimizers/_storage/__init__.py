"""The ways in which an optimizer can keep weights and moments. A new one is a file here, and an entry below."""

import functools

import torch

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
}
PLAIN_STORAGE = Storage(WeightFormat(), {}, tuple(WEIGHT_FORMATS.values()))
_MOMENT_OPTIONS = {"exp_avg": "exp_avg_dtype", "exp_avg_sq": "exp_avg_sq_dtype"}


def chosen_storage(optimizer: object, has_wide_moments: bool = False) -> Storage:
    """What the options of FusedAdam or FusedLAMB ask for. They are attributes of the same names."""
    ways = tuple([name for name in WEIGHT_FORMATS if getattr(optimizer, name, False)])
    return _storage(ways, tuple([getattr(optimizer, name) for name in _MOMENT_OPTIONS.values()]), has_wide_moments)


@functools.cache
def _storage(ways: tuple[str, ...], dtypes: tuple[torch.dtype | None, ...], has_wide_moments: bool) -> Storage:
    for option, dtype in zip(_MOMENT_OPTIONS.values(), dtypes):
        if dtype is not None and dtype not in MOMENT_FORMATS:
            raise ValueError(f"{option} is {dtype}, but it must be {' or '.join(map(str, MOMENT_FORMATS))}.")
    if len(ways) > 1:
        raise ValueError(f"{' and '.join(ways)} are different ways to keep small updates. Choose one.")
    return PLAIN_STORAGE._replace(
        weights=WEIGHT_FORMATS[ways[0]] if ways else PLAIN_STORAGE.weights,
        moments={name: MOMENT_FORMATS[dtype] for name, dtype in zip(_MOMENT_OPTIONS, dtypes) if dtype is not None},
        has_wide_moments=has_wide_moments,
    )
