"""What a kernel's name tells."""

import functools
import re

from apex.pyprof._calls import DTYPES

TENSOR_CORE_MARKS = ("16816", "1688", "884", "wgmma", "gmma", "tensorop", "xmma", "nvjet", "flash", "fmha")
PLAIN_CORE_MARKS = ("ffma",)  # these overrule the above
LAYOUT_MARKS = ("nchwtonhwc", "nhwctonchw", "tensortransform", "addpadding", "converttensor")
PRODUCT_MARKS = ("gemm", "gemv", "dot_kernel", "dgrad", "wgrad", "convolve", *TENSOR_CORE_MARKS)

_NOISE = re.compile(r"^void |^std::enable_if::type |\b(?:at|cuda|native)::")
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


def float_type(name: str) -> str | None:
    """The first floating type among the template arguments."""
    found = _FLOAT.search(name)
    return _FLOATS[found[0]] if found else None
