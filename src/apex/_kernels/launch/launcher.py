"""The one way in which kernels are launched, and the facts about a device that launch settings depend on."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from apex._kernels.launch import entries
from apex._kernels.launch.building import build_side_by_side
from apex._kernels.launch.dependent import early_launch
from apex._kernels.launch.ranges import describe_constants, launch_range
from apex._runtime.replay import Links, Step, filled, recording
from apex._runtime.torch_private.profiling import profiler

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.uint8: tl.uint8}

if triton.knobs.runtime.interpret:
    from apex._kernels.launch.interpreter import keep_masks_boolean

    keep_masks_boolean()


class Launcher:
    """Decorates a `triton.jit` function, and calls its compiled forms without Triton's per-launch binding.

    Call it as `kernel(device, grid, *arguments, **constants)`. The constants are the `tl.constexpr` parameters, which
    come last, and options such as `num_warps`. It runs on the current stream of `device`; an empty grid runs nothing.
    A constant named `EARLY` is supplied here: see `dependent`.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        build_side_by_side(kernel)
        self.names = list(inspect.signature(kernel.fn).parameters)
        self._bound: dict[tuple[Any, ...], Bound] = {}

    def __call__(self, device: torch.device, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        (self._bound.get((*constants, *constants.values())) or self.bind(**constants))(device, grid, *arguments)

    def bind(self, **constants: Any) -> "Bound":
        return self._bound.setdefault((*constants, *constants.values()), Bound(self, constants))

    def launch_through_triton(self, grid: tuple[int, ...], arguments: Sequence[Any], constants: dict[str, Any]) -> Any:
        return self.kernel[grid](*arguments, **constants, enable_fp_fusion=True)


class Bound:
    """A kernel with its constants."""

    def __init__(self, launcher: Launcher, constants: dict[str, Any]) -> None:
        self._launcher, self._constants = launcher, constants
        self._compiled: dict[tuple[Any, ...], Compiled] = {}
        self._description = ""

    def __call__(
        self, device: torch.device, grid: tuple[int, ...], *arguments: Any, in_range: bool = False
    ) -> "Compiled | None":
        if 0 in grid:
            return None
        if recording.recorder is not None:
            recording.recorder.launch(arguments, functools.partial(self._launch_for_replay, device, grid, arguments))
            return None
        if profiler._is_profiler_enabled and not in_range:
            with self._profiler_range(arguments):
                return self(device, grid, *arguments, in_range=True)
        index = device.index
        key: list[Any] = [index]
        values = _specialise(arguments, key)
        if compiled := self._compiled.get(tuple(key)):
            compiled((*grid, 1, 1)[:3], values)
            return compiled
        constants = self._constants | early_launch(device) if "EARLY" in self._launcher.names else self._constants
        with contextlib.nullcontext() if index is None else torch.cuda.device(index):
            kernel = self._launcher.launch_through_triton(grid, arguments, constants)
        # The interpreter compiles nothing, and AMD's backend also specialises on the size of each allocation.
        if index is None or torch.version.hip is not None:
            return None
        trailing = [constants[name] for name in self._launcher.names[len(arguments) :]]
        return self._compiled.setdefault(tuple(key), Compiled(kernel, index, trailing))

    def _launch_for_replay(
        self, device: torch.device, grid: tuple[int, ...], arguments: Sequence[Any], template: list[Any], links: Links
    ) -> Step:
        compiled, whole_grid = self(device, grid, *arguments), (*grid, 1, 1)[:3]

        def step(table: list[Any]) -> None:
            if compiled is None or profiler._is_profiler_enabled:
                self(device, grid, *filled(template, links, table))
                return
            values = template.copy()
            for position, slot in links:
                values[position] = table[slot].data_ptr()
            compiled(whole_grid, values)

        return step

    def _profiler_range(self, arguments: Sequence[Any]) -> Any:
        self._description = self._description or describe_constants(self._constants)
        return launch_range(self._launcher.kernel.fn.__name__, self._launcher.names, arguments, self._description)


class Compiled:
    """One compiled form of a kernel, on one GPU. It takes addresses in the place of tensors."""

    entry_of: Any = staticmethod(entries.public)  # until the probe has found a quicker one that works

    def __init__(self, kernel: Any, index: int, constants: list[Any]) -> None:
        self.kernel, self._index, self._constants = kernel, index, constants
        self._stream_of = triton.runtime.driver.active.get_current_stream
        self._has_rivals = torch.cuda.device_count() > 1
        self._run, self._setup = self.entry_of(kernel)

    def __call__(self, grid: tuple[int, ...], values: Sequence[Any]) -> None:
        if self._has_rivals and torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                self(grid, values)
        else:
            self._run(*grid, self._stream_of(self._index), *self._setup, *values, *self._constants)


def _specialise(arguments: Sequence[Any], key: list[Any]) -> list[Any]:
    """Append to `key` all that Triton specialises `arguments` on, and return them with tensors as addresses."""
    values = []
    for value in arguments:
        kind = type(value)
        if kind is float or value is None:
            key.append(kind)
        elif kind is int:
            key.append((value == 1, value % 16 == 0, -(2**31) <= value < 2**31))
        elif kind is tuple:
            key.append(len(value))
            if set(map(type, value)) == {float}:
                key.append(tuple)
            else:
                value = tuple(_specialise(value, key))
        else:
            dtype, value = value.dtype, value.data_ptr()
            key.append((dtype, value % 16 == 0))
        values.append(value)
    return values


def current_stream(index: int | None) -> int:
    return 0 if index is None else triton.runtime.driver.active.get_current_stream(index)


def own_warps(warps: int, function: Any) -> int:
    """As many threads as so many warps of 32 have, on a GPU whose own may be wider. `function` is any under `jit`."""
    is_compiled = isinstance(function, triton.JITFunction)
    return max(1, warps * 32 // (triton.runtime.driver.active.get_current_target().warp_size if is_compiled else 32))


def register_limit(count: int, function: Any) -> dict[str, int]:
    """The option that allows each thread so many, where there is one. `function` is any under `jit`."""
    is_compiled = isinstance(function, triton.JITFunction)
    is_nvidia = is_compiled and triton.runtime.driver.active.get_current_target().backend == "cuda"
    return {"maxnreg": count} if is_nvidia else {}


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """The interpreter gets a small count, so that small tests go round the loops of persistent kernels."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


@functools.cache
def shared_memory(device: torch.device) -> int:
    """The bytes of shared memory that one program may use. The interpreter gets the least of any supported GPU."""
    if device.type != "cuda":
        return 64 * 1024
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


@functools.cache
def cache_bytes(device: torch.device) -> int:
    """Of the L2 cache. The interpreter's suits its count of multiprocessors."""
    return torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 2**20


# Triton's own two take microseconds when called from Python.
def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
