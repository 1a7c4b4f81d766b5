"""Opens a sharded optimizer's masters and state for editing, as whole tensors on the CPU. All ranks must do so."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded import adam_state, share_checkpoint
from apex.contrib.optimizers._sharded.after_backward import AfterBackwardOptimizer

Wholes = dict[Tensor, dict[str, Any]]  # for each parameter: its master, as "param", and its state

_NAMES_IN_SHARES = dict(zip(share_checkpoint.NAMES, adam_state.NAMES))


@contextlib.contextmanager
def whole_state(optimizer: Any) -> Iterator[Wholes]:
    optimizer.param_sync()
    if saves_shares := isinstance(optimizer, AfterBackwardOptimizer):
        optimizer._init_trainable()
    saved = optimizer.state_dict()
    wholes = _gathered(optimizer._buckets, saved) if saves_shares else _by_parameter(optimizer.param_groups, saved)
    try:
        yield wholes
    finally:
        for key, name in _NAMES_IN_SHARES.items() if saves_shares and wholes else ():
            shards = [b.shard_of([wholes[p][name] for p in b.params], torch.float32) for b in optimizer._buckets]
            saved[key] = torch.cat(shards)
        optimizer.load_state_dict(saved)


def _by_parameter(groups: list[dict[str, Any]], saved: dict[str, Any]) -> Wholes:
    pairs = (pair for own, group in zip(groups, saved["param_groups"]) for pair in zip(own["params"], group["params"]))
    return {p: saved["state"].get(key, {}) for p, key in pairs}


def _gathered(buckets: list[Any], saved: dict[str, Tensor]) -> Wholes:
    """From a checkpoint that holds only this rank's shards."""
    wholes: Wholes = {}
    for key, name in _NAMES_IN_SHARES.items():
        for bucket, shard in zip(buckets, saved[key].split([bucket.shard_size for bucket in buckets])):
            for p, whole in zip(bucket.params, bucket.wholes_of(shard)):
                wholes.setdefault(p, {})[name] = whole
    return wholes
