"""Writing files and standard output."""

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Refuses before the work is done, not after. The result is absolute, as the work may change directory."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {str(path)!r}: its folder does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {str(path)!r}: it is a folder or a device, not a file.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot write {str(path)!r}: its folder is read-only.")
    return target


@contextlib.contextmanager
def written_whole(target: Path) -> Iterator[IO[bytes]]:
    """Whatever happens, `target` is either as it was or complete."""
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def standard_output() -> Iterator[IO[str]]:
    """Ends the program quietly if the reader has gone, as `head` does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield sys.stdout
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain
        sys.exit(0)


def print_lines(lines: Iterable[str]) -> None:
    with standard_output() as stream:
        stream.writelines(f"{line}\n" for line in lines)


def note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)
