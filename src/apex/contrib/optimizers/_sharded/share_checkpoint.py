"""Checks on the checkpoints that hold one rank's share: DistributedFusedLAMB's, and those of the Adam of 2020."""

from collections.abc import Sequence
from typing import Any

from apex.contrib.optimizers._sharded.bucket import StateBucket

FORMAT = 1
NAMES = ("fp32_p", "fp32_m", "fp32_v")
_UNNAMED_RULE = "LAMB"

# For each parameter of each bucket: its group, its index there, its shape, and the strides that order its elements.
Layout = list[list[tuple[int, int, tuple[int, ...], tuple[int, ...]]]]


def layout_of(buckets: Sequence[StateBucket]) -> Layout:
    return [
        [
            (its.param_group_id, its.param_id, tuple(shape), tuple(s for s, size in zip(strides, shape) if size > 1))
            for its, shape, strides in zip(bucket.fragments, bucket.layout.shapes, bucket.layout.strides)
        ]
        for bucket in buckets
    ]


def checked_metadata(saved: dict[str, Any], owner: str, rule: str, here: tuple[int, int]) -> dict[str, Any]:
    """Empty if the checkpoint has none. `here` is this rank, and the number of ranks."""
    about = getattr(saved, "_metadata", {})
    if missing := [name for name in ("step", *NAMES) if name not in saved]:
        raise ValueError(f"this is not a checkpoint of {owner}: it lacks {missing}.")
    if about.get("format", FORMAT) != FORMAT:
        raise ValueError(f"the checkpoint has format {about['format']!r}, but only format {FORMAT} can be read.")
    if about and (its_rule := about.get("rule", _UNNAMED_RULE)) != rule:
        raise ValueError(f"the checkpoint is of a sharded {its_rule}, but {owner} runs {rule}.")
    if tuple(about.get("rank", here)) != here:
        raise ValueError("the checkpoint is of rank {} of {}, but this is rank {} of {}.".format(*about["rank"], *here))
    return about


def check_fit(saved: dict[str, Any], layout: Layout | None, buckets: Sequence[StateBucket]) -> None:
    """The sizes alone can agree while each element belongs to another weight."""
    if layout is not None and layout != (own := layout_of(buckets)):
        if odd := {entry for bucket in layout for entry in bucket} ^ {entry for bucket in own for entry in bucket}:
            raise ValueError(
                "parameter {1} of group {0} was frozen, or had another shape or memory format, ".format(*min(odd))
                + "in the run that wrote the checkpoint. Set the model up as it was then."
            )
        raise ValueError(
            "the checkpoint has its parameters in other buckets, since they differed in dtype or in when they began to "
            "train. Give them the dtypes that they had, and load it before the first step."
        )
    size = sum(bucket.shard_size for bucket in buckets)
    for name in NAMES:
        if saved[name].shape != (size,):
            raise ValueError(
                f"{name} has shape {tuple(saved[name].shape)} in the checkpoint, but this rank holds {size} "
                "elements. It is of another model or number of ranks, or NVIDIA Apex wrote it."
            )
