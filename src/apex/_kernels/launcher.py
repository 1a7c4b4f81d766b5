"""The one way in which kernels are launched, and the facts about a device that launch settings depend on."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.uint8: tl.uint8}


class Launcher:
    """Decorates a `triton.jit` function, and calls its compiled forms without Triton's per-launch binding.

    Call it as `kernel(device, grid, *arguments, **constants)`. The constants are the `tl.constexpr` parameters, which
    come last, and options such as `num_warps`. It runs on the current stream of `device`; an empty grid runs nothing.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._names = list(inspect.signature(kernel.fn).parameters)
        self._compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def __call__(self, device: torch.device, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if 0 in grid:
            return
        index = device.index
        if index is not None and index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self(device, grid, *arguments, **constants)
        key = [index, *constants.items()]
        values = _specialise(arguments, key)
        if found := self._compiled.get(tuple(key)):
            found[0][(*grid, 1, 1)](*values, *found[1], stream=current_stream(index))
            return
        compiled = self.launch_through_triton(grid, arguments, constants)
        # The interpreter compiles nothing, and AMD's backend also specialises on the size of each allocation.
        if index is not None and torch.version.hip is None:
            self._compiled[tuple(key)] = compiled, [constants[name] for name in self._names[len(arguments) :]]

    def launch_through_triton(self, grid: tuple[int, ...], arguments: Sequence[Any], constants: dict[str, Any]) -> Any:
        return self.kernel[grid](*arguments, **constants, enable_fp_fusion=True)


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
            value = tuple(_specialise(value, key))
        else:
            dtype, value = value.dtype, value.data_ptr()
            key.append((dtype, value % 16 == 0))
        values.append(value)
    return values


def current_stream(index: int | None) -> int:
    return 0 if index is None else triton.runtime.driver.active.get_current_stream(index)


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


# Triton's own two take microseconds when called from Python.
def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
