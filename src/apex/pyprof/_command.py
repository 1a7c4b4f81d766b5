"""What `parse` and `prof` share: reading the input, and telling what it lacks."""

import contextlib
import gc
import sys
from collections.abc import Iterator

from apex.pyprof._output import note
from apex.pyprof._read import BadInput, load
from apex.pyprof._rows import CPU, Row


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Reading makes millions of objects and no garbage, and the collector would walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def rows_or_exit(file: str | None) -> list[Row]:
    try:
        with _without_collections():
            rows = load(file)
    except BadInput as error:
        sys.exit(f"error: {error}")
    if not rows:
        note("found no kernels and no operators.")
    elif rows[0].device == CPU:
        note("found no GPU kernels, so each row is an operator and its CPU time.")
    if any(row.operation.family for row in rows) and not any(row.bytes for row in rows):
        if any(row.flops for row in rows):
            note("the trace has no dtypes, so bytes are unknown. PyTorch records them since 1.9.")
        else:
            note("the trace has no shapes, so FLOPs and bytes are unknown. Record it with record_shapes=True.")
    return rows
