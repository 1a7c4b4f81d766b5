"""What `parse` and `prof` share: reading the input, and telling what it lacks."""

import sys

from apex._runtime.garbage import without_collections
from apex.pyprof._output import note
from apex.pyprof._read import BadInput, load
from apex.pyprof._rows import CPU, Row


def rows_or_exit(file: str | None) -> list[Row]:
    try:
        with without_collections():  # reading makes millions of objects to walk, and no garbage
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
