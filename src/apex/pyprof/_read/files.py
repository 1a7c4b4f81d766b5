"""Opens a file as text, gzipped or not and in any Unicode encoding, within the limits of size."""

import codecs
import contextlib
import gzip
import json
import os
import sys
import zlib
from collections.abc import Iterator
from typing import Any, cast

MOST_BYTES = 8 * 2**30
MOST_ITEM_CHARACTERS = 4 * 2**20  # of one event or line
# Real traces shrink 10 to 40 times. Without this limit, a few megabytes of gzip could hold the reader for minutes.
MOST_EXPANSION, EXPANSION_GRACE = 500, 16 * 2**20
# A real event or line takes several bytes even when gzipped, and an empty one costs nearly as much time to read.
MOST_ITEMS_PER_BYTE, ITEM_GRACE = 1, 2**16
CHUNK = 2**20


class BadInput(Exception):
    """A file that cannot be read. The message names the cause."""


class _Counted:
    """Counts the bytes that are read, and serves first those that were already taken from the stream."""

    def __init__(self, stream: Any, taken: bytes) -> None:
        self._stream, self._taken, self.count = stream, taken, 0

    def read(self, size: int) -> bytes:
        data, self._taken = self._taken[:size], self._taken[size:]
        data += self._stream.read(size - len(data))
        self.count += len(data)
        return data


class Text:
    """`head` is the first chunk, and `read` gives the ones after it, then ""."""

    def __init__(self, stream: Any) -> None:
        magic = stream.read(2)
        self._stored, self._size, self._items = _Counted(stream, magic), 0, 0
        self._plain = gzip.open(cast(Any, self._stored)) if magic == b"\x1f\x8b" else self._stored  # noqa: SIM115
        data = self._read_bytes()
        self._decoder = codecs.getincrementaldecoder(json.detect_encoding(data))(errors="replace")
        self.head = self._decoder.decode(data)

    def read(self) -> str:
        data = self._read_bytes()
        return self._decoder.decode(data, final=not data)

    def count_item(self) -> None:
        """To be called for each event or line."""
        self._items += 1
        if self._items > ITEM_GRACE + MOST_ITEMS_PER_BYTE * self._stored.count:
            raise BadInput("it expands to more events or lines than it has bytes, which no real trace does")

    def _read_bytes(self) -> bytes:
        data = self._plain.read(CHUNK)
        self._size += len(data)
        _check_size(self._size)
        if self._size > max(EXPANSION_GRACE, MOST_EXPANSION * self._stored.count):
            raise BadInput(f"it expands more than {MOST_EXPANSION} times, which no real trace does")
        return data


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise BadInput(f"it is larger than the limit of {MOST_BYTES >> 30} GiB. Profile fewer steps")


@contextlib.contextmanager
def opened(file: str | None) -> Iterator[Text]:
    """The file, or for None standard input. A failure to read it, now or in the block, raises `BadInput`."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if file is None else open(file, "rb") as stream:
            _check_size(0 if file is None else os.fstat(stream.fileno()).st_size)
            yield Text(stream)
    except EOFError:
        raise BadInput("it is truncated: its gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BadInput(f"its gzip stream is damaged ({error})") from None
    except OSError as error:
        raise BadInput(error.strerror or str(error)) from None
