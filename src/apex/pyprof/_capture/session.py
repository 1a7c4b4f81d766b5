"""`profile`."""

import contextlib
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from apex._runtime.torch_private import profiling
from apex.pyprof._capture.list_sizes import noted_list_sizes
from apex.pyprof._capture.module_paths import module_ranges
from apex.pyprof._capture.nvtx_mirror import mirrored_nvtx
from apex.pyprof._capture.ranges import OpenRange, is_profiling, replaced
from apex.pyprof._capture.trace_file import save_trace
from apex.pyprof._output import check_writable
from apex.pyprof._range_names import LIST_SIZES


@contextlib.contextmanager
def profile(
    path: str | os.PathLike[str], *, from_start: bool = True, stacks: bool = True, modules: bool = True
) -> Iterator[None]:
    """Record the block into the Chrome trace `path`, gzipped if it ends in .gz. It is written after an exception too.

    With `from_start=False`, only what lies between `torch.cuda.profiler.start()` and `stop()` is recorded.
    `stacks` records source lines and `modules` the attribute paths of layers. Both slow the host down.
    """
    target = check_writable(path)
    if profiling.CAN_TELL and is_profiling():
        raise RuntimeError("a profiler is already running, and PyTorch allows only one. End the outer one first.")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".pyprof", dir=target.parent)))
        sizes = stack.enter_context(noted_list_sizes())
        windows = _Windows(folder, stacks, stack.enter_context(mirrored_nvtx()), sizes)
        if modules:
            stack.enter_context(module_ranges())
        controls = (_nothing, _nothing) if from_start else (windows.start, windows.stop)
        for replacement in _nvprof_controls(*controls):
            stack.enter_context(replaced(*replacement))
        if from_start:
            windows.start()
        try:
            yield
        finally:
            if os.getpid() == windows.process:  # and not a fork of it, on its way out
                windows.stop()
                if not windows.files:
                    warnings.warn("torch.cuda.profiler.start() was never called, so the trace is empty.", stacklevel=3)
                save_trace(windows.files, target)


def _nothing(*arguments: Any) -> None:
    return None


def _nvprof_controls(start: Callable[[], None], stop: Callable[[], None]) -> list[tuple[Any, str, Any]]:
    """What scripts call to steer nvprof. `emit_nvtx` would take the place of our profiler, so it does nothing."""
    real = torch.cuda.cudart

    class Runtime:
        def __getattr__(self, name: str) -> Any:
            action = {"cudaProfilerStart": start, "cudaProfilerStop": stop}.get(name)
            return getattr(real(), name) if action is None else lambda: action() or 0

    emit_nvtx = torch.autograd.profiler.emit_nvtx
    return [
        (torch.cuda.profiler, "start", start),
        (torch.cuda.profiler, "stop", stop),
        (torch.cuda, "cudart", Runtime),
        (emit_nvtx, "__enter__", lambda self: self),
        (emit_nvtx, "__exit__", _nothing),
    ]


class _Windows:
    """Each stretch between a start and a stop is a run of the profiler, with a file of its own."""

    def __init__(self, folder: Path, stacks: bool, pushed: list[OpenRange], list_sizes: dict[int, set[int]]) -> None:
        self._folder, self._stacks, self._pushed, self._list_sizes = folder, stacks, pushed, list_sizes
        self._profiler: torch.profiler.profile | None = None
        self.files: list[Path] = []
        self.process = os.getpid()

    def start(self) -> None:
        if self._profiler is not None:
            return
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if torch.cuda.is_available() else [])]
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # earlier work would show as kernels that nothing launched
        self._profiler = torch.profiler.profile(activities=activities, record_shapes=True, with_stack=self._stacks)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*clears events at the end of each cycle")
            self._profiler.start()
        for pushed in self._pushed:
            pushed.open()

    def stop(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        if not is_profiling():
            raise RuntimeError("the profiled code ran a profiler of its own, which ended ours. Use one of the two.")
        for pushed in reversed(self._pushed):
            pushed.close()
        unambiguous = [[blocks, *sizes] for blocks, sizes in self._list_sizes.items() if len(sizes) == 1]
        profiler.add_metadata_json(LIST_SIZES, json.dumps(unambiguous))
        profiler.stop()
        self.files.append(self._folder / f"{len(self.files)}.json")
        profiler.export_chrome_trace(str(self.files[-1]))
