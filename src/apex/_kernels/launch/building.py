"""Before 3.7, Triton builds a C launcher after each kernel. It takes as long, and need not wait for the kernel."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
from triton.compiler import ASTSource

BUILDS_C_FOR_EACH_KERNEL = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 7)


def build_side_by_side(kernel: Any) -> None:
    """A thread puts the launcher in Triton's cache. If that fails, Triton builds it afterwards as usual."""
    if not (BUILDS_C_FOR_EACH_KERNEL and (compile_kernel := getattr(kernel, "_do_compile", None))):
        return

    def build_launcher(_key: Any, signature: Any, _device: Any, constants: Any, *_: Any) -> None:
        # With no compiled kernel to describe it raises, but only once it has built.
        triton.runtime.driver.active.launcher_cls(ASTSource(kernel, dict(signature), constants), None)

    def compile_both(*arguments: Any, **keywords: Any) -> Any:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(build_launcher, *arguments)
            return compile_kernel(*arguments, **keywords)

    kernel._do_compile = compile_both
