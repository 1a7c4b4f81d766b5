"""A block around several asynchronous collectives, as NeMo writes it. The messages are not merged."""

import contextlib
from collections.abc import Iterator
from typing import Any

from apex._distributed.collectives import wait_for


class Works:
    def __init__(self) -> None:
        self.works: list[Any] = []

    def wait(self) -> None:
        while self.works:
            wait_for(self.works.pop(0))


@contextlib.contextmanager
def coalescing_manager(group: Any = None, device: Any = None, async_ops: Any = False) -> Iterator[Works]:
    """Its end waits for what was appended, unless `async_ops`. A list there is the caller's to wait for."""
    yield (works := Works())
    if not async_ops:
        works.wait()


def append_work(cm: Works, work: Any) -> None:
    if work is not None:
        cm.works.append(work)
