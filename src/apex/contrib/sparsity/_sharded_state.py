"""Opens a sharded optimizer's masters and state for editing, as whole tensors on the CPU. All ranks must do so."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB

Wholes = dict[Tensor, dict[str, Any]]  # for each parameter: its master, as "param", and its state

_LAMB_NAMES = {"fp32_p": "param", "fp32_m": "exp_avg", "fp32_v": "exp_avg_sq"}


@contextlib.contextmanager
def whole_state(optimizer: Any) -> Iterator[Wholes]:
    optimizer.param_sync()
    if is_lamb := isinstance(optimizer, DistributedFusedLAMB):
        optimizer._lazy_init_stage2()
    saved = optimizer.state_dict()
    wholes = _gathered(optimizer._buckets, saved) if is_lamb else _by_parameter(optimizer.param_groups, saved)
    try:
        yield wholes
    finally:
        for key, name in _LAMB_NAMES.items() if is_lamb and wholes else ():
            shards = [b.shard_of([wholes[p][name] for p in b.params], torch.float32) for b in optimizer._buckets]
            saved[key] = torch.cat(shards)
        optimizer.load_state_dict(saved)


def _by_parameter(groups: list[dict[str, Any]], saved: dict[str, Any]) -> Wholes:
    pairs = (pair for own, group in zip(groups, saved["param_groups"]) for pair in zip(own["params"], group["params"]))
    return {p: saved["state"].get(key, {}) for p, key in pairs}


def _gathered(buckets: list[Any], saved: dict[str, Tensor]) -> Wholes:
    """DistributedFusedLAMB saves only this rank's shards."""
    wholes: Wholes = {}
    for key, name in _LAMB_NAMES.items():
        for bucket, shard in zip(buckets, saved[key].split([bucket.shard_size for bucket in buckets])):
            for p, whole in zip(bucket.params, bucket.wholes_of(shard)):
                wholes.setdefault(p, {})[name] = whole
    return wholes
