"""Joins the profiler's files into the one that the user asked for."""

import gzip
import json
import shutil
from pathlib import Path
from typing import IO, Any

from apex.pyprof._output import note, written_whole
from apex.pyprof._read.damage import Damage
from apex.pyprof._read.files import opened
from apex.pyprof._read.json_stream import events_of

_IDS_PER_WINDOW = 2**32


def save_trace(windows: list[Path], target: Path) -> None:
    with written_whole(target) as stream:
        out: Any = gzip.GzipFile("", "wb", 6, stream) if target.suffix == ".gz" else stream
        with out:
            if len(windows) == 1:
                with windows[0].open("rb") as source:
                    shutil.copyfileobj(source, out)
            else:
                _join(windows, out)


def _join(windows: list[Path], out: IO[bytes]) -> None:
    metadata: dict[str, Any] = {"schemaVersion": 1}
    out.write(b'{"traceEvents": [')
    separator, damage = "", Damage()
    for number, window in enumerate(windows):
        with opened(str(window)) as text:
            for event in events_of(text, metadata, damage):
                if event.get("cat") == "fwdbwd":  # each run numbers these from 1
                    event["id"] += number * _IDS_PER_WINDOW
                if event.get("args", {}).get("External id"):
                    event["args"]["External id"] += number * _IDS_PER_WINDOW
                out.write(f"{separator}\n{json.dumps(event)}".encode())
                separator = ","
    out.write(f"\n], {json.dumps(metadata)[1:]}\n".encode())
    for message in damage.notes():
        note(message)
