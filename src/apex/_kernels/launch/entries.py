"""The ways into a kernel that Triton has compiled. The quick ones are private, and differ between its releases.

Each returns a function and its fixed arguments, which come after the grid and the stream, and before the kernel's own.
"""

from collections.abc import Callable
from typing import Any

Entry = tuple[Callable[..., Any], tuple[Any, ...]]


def c_function(kernel: Any) -> Entry:
    """Where each kernel has one, the wrapper around it only adds scratch memory."""
    run = kernel.run
    if run.global_scratch_size or run.profile_scratch_size:
        return wrapper(kernel)
    options = (run.launch_cooperative_grid, run.launch_pdl, None, None)
    return run.launch, (kernel.function, *options, kernel.packed_metadata, None, None, None)


def wrapper(kernel: Any) -> Entry:
    return kernel.run, (kernel.function, kernel.packed_metadata, None, None, None)


def public(kernel: Any) -> Entry:
    """It takes 5 microseconds longer."""
    return lambda x, y, z, stream, *arguments: kernel[x, y, z](*arguments, stream=stream), ()


QUICK = (c_function, wrapper)
