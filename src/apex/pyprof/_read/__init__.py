"""Turns a trace or a .dict file into rows."""

import re

from apex.pyprof._output import note
from apex.pyprof._read.autograd import link_autograd
from apex.pyprof._read.cpu_rows import cpu_rows
from apex.pyprof._read.damage import Damage
from apex.pyprof._read.dict_lines import read_dict_lines
from apex.pyprof._read.events import collect
from apex.pyprof._read.files import BadInput, Text, opened
from apex.pyprof._read.gpu_rows import gpu_rows
from apex.pyprof._read.old_convolutions import complete_convolutions
from apex.pyprof._rows import Row

__all__ = ["BadInput", "load"]

_DICT_LINE = re.compile(r"""\{\s*'|\{[^\n]*"k(?:Short|Long)Name"\s*:""")


def load(file: str | None) -> list[Row]:
    """Reads standard input if `file` is None or "-". Raises `BadInput`, whose message is one line."""
    file = None if file == "-" else file
    try:
        with opened(file) as text:
            # `parse` writes nothing for a trace without kernels.
            if not text.head and (file is None or file.removesuffix(".gz").endswith(".dict")):
                return []
            return _read(text)
    except BadInput as error:
        raise BadInput(f"cannot read {'standard input' if file is None else repr(file)}: {error}.") from None


def _read(text: Text) -> list[Row]:
    start = text.head.lstrip()[:65536]
    if _DICT_LINE.match(start):
        return read_dict_lines(text)
    if start.startswith(("{", "[")):
        return _read_trace(text)
    if start.startswith("SQLite format"):
        raise BadInput("it is a database, as nvprof and Nsight write. Capture with `python -m apex.pyprof` instead")
    raise BadInput("it is neither a torch.profiler trace nor a .dict file" if start else "it is empty")


def _read_trace(text: Text) -> list[Row]:
    trace = collect(text, damage := Damage())
    link_autograd(trace)
    complete_convolutions(trace)
    for message in damage.notes():
        note(message)
    return gpu_rows(trace) if trace.kernels else cpu_rows(trace)
