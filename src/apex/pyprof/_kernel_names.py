"""What a kernel's name tells."""

import functools
import re

from apex.pyprof._calls import DTYPES

# AMD's: Tensile's matrix instructions, Composable Kernel, MIOpen's assembly, and AOTriton's attention
MATRIX_CORE_MARKS = ("_mi16x16", "_mi32x32", "_mi4x4", "mfma", "xdl", "_gtcx", "attn_fwd", "bwd_kernel_d")
TENSOR_CORE_MARKS = (
    *("16816", "1688", "884", "wgmma", "gmma", "wmma", "tensorop", "xmma", "nvjet", "flash", "fmha"),
    *MATRIX_CORE_MARKS,
)
PLAIN_CORE_MARKS = ("ffma",)  # these overrule the above
LAYOUT_MARKS = ("nchwtonhwc", "nhwctonchw", "tensortransform", "addpadding", "converttensor")
PRODUCT_MARKS = ("gemm", "gemv", "dot_kernel", "dgrad", "wgrad", "convolve", "cijk_", *TENSOR_CORE_MARKS)

_NOISE = re.compile(r"^void |^std::enable_if::type |\b(?:at|cuda|native)::")
_COLLECTIVE = re.compile(
    r"(?:void )?(?:[nr]ccl|msccl)(?:Dev)?(?:Kernel|_main_kernel)?_?((?:(?!Ring|Tree)[A-Z][a-z]+){0,4})"
)
_FLOATS = {DTYPES[dtype][2]: dtype for dtype in ("float16", "bfloat16", "float32", "float64")}
_FLOAT = re.compile(rf"\b(?:{'|'.join(_FLOATS)})\b")


@functools.lru_cache(maxsize=4096)
def shorten(name: str) -> str:
    """Without template arguments, parameters and PyTorch's namespaces."""
    kept, depth = [], 0
    for piece in re.split(r"([<(>)])", name.replace("(anonymous namespace)::", "")):
        if piece in ("<", "("):
            depth += 1
        elif piece in (">", ")"):
            depth = max(0, depth - 1)
        elif not depth:
            kept.append(piece)
    return _NOISE.sub("", "".join(kept)).strip() or name


@functools.lru_cache(maxsize=16384)
def has_mark(name: str, marks: tuple[str, ...]) -> bool:
    lowered = name.lower()
    return any(mark in lowered for mark in marks)


def names_tensor_cores(name: str) -> bool:
    return has_mark(name, TENSOR_CORE_MARKS) and not has_mark(name, PLAIN_CORE_MARKS)


def names_exact_float32(name: str) -> bool:
    """AMD's matrix cores also multiply float32 as it is, no faster than the other cores. Tensile calls its TF32 MX."""
    return has_mark(name, MATRIX_CORE_MARKS) and not has_mark(name, ("_mx_", "xf32", "tf32"))


def collective_of(name: str) -> str | None:
    """Such as "AllReduce", if the kernel is NCCL's or RCCL's."""
    found = _COLLECTIVE.match(name)
    return found and (found[1] or "Generic")


def float_type(name: str) -> str | None:
    """The first floating type among the template arguments."""
    found = _FLOAT.search(name)
    return _FLOATS[found[0]] if found else None
