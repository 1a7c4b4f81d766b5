"""The names of the ranges that a capture opens, and that a reader looks for."""

import re
from urllib.parse import quote, unquote

LAYER = "layer:"  # followed by a user's label
MODULE = "apex.module:"  # by a module's path
STEP = "Optimizer.step#"  # by the optimizer's class and ".step". PyTorch opens it
CALL = "apex.call:"  # by a marker
LIST_SIZES = "apex_list_sizes"  # not a range, but a key of the trace's metadata

_ENCODED = "apex.quoted:"
_SURVIVES = re.compile(r"[ !#-\[\]-~]*")


def encode(name: str) -> str:
    """PyTorch's exporter leaves `"` unescaped, changes `\\`, and writes "unknown" for a name that is not ASCII."""
    if _SURVIVES.fullmatch(name) and not name.startswith(_ENCODED):
        return name
    return _ENCODED + quote(name, errors="replace")


def decode(name: str) -> str:
    return unquote(name.removeprefix(_ENCODED)) if name.startswith(_ENCODED) else name
