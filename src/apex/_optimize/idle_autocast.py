"""Switches autocast off for a program in which it would cast nothing, since it costs host time at every operation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from apex._optimize.tracing.signature import Meta
from apex._runtime.precision import autocast_off


def is_idle(graph: fx.Graph, autocast: torch.dtype | None) -> bool:
    """Whether autocast is on, and every floating-point tensor that is used has its dtype already."""
    metas = [node.meta.get("tensor") for node in graph.nodes if node.users]
    dtypes = {meta.dtype for meta in metas if isinstance(meta, Meta) and meta.dtype.is_floating_point}
    return dtypes == {autocast}


def without_autocast(program: Callable[..., Any]) -> Callable[..., Any]:
    def run(inputs: Sequence[Tensor], state: Sequence[Tensor], report: Any) -> Any:
        with autocast_off(inputs[0]):
            return program(inputs, state, report)

    return run
