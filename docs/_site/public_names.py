"""Finds what the installed packages offer, and the shortest path to each thing."""

import importlib
import inspect
import re
import symtable
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
_FILES = {
    ".".join(file.relative_to(ROOT / top).with_suffix("").parts).removesuffix(".__init__"): file
    for top in ("src", "shims")
    for file in (ROOT / top).rglob("*.py")
}
# Apex's callers take their samplers from `_data`.
MODULES = {path: file for path, file in _FILES.items() if "._" not in path or path == "apex.transformer._data"}


class Entry(NamedTuple):
    value: Any
    paths: list[str]  # the preferred one first


def is_ours(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").partition(".")[0] in MODULES


def is_code(value: Any) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value)


def entries() -> list[Entry]:
    found: dict[int, Entry] = {}
    for path, value in _offers():
        found.setdefault(id(value), Entry(value, [])).paths.append(path)
    for value, paths in found.values():
        own_name = f".{getattr(value, '__name__', '')}"
        paths.sort(key=lambda path: (not path.startswith("apex."), not path.endswith(own_name), path.count("."), path))
    return sorted(found.values(), key=lambda entry: entry.paths[0].lower().rpartition("."))


def methods_of(kind: type, listed: set[int]) -> dict[str, Any]:
    """Its public methods and properties, with those of its bases that are not `listed` themselves."""
    covered = {above for base in kind.__mro__[1:] if id(base) in listed for above in base.__mro__}
    methods = {}
    for base in reversed([base for base in kind.__mro__ if is_ours(base) and base not in covered]):
        for name, member in vars(base).items():
            function = getattr(member, "__func__", None) or getattr(member, "fget", member)
            if not name.startswith("_") and inspect.isfunction(function) and is_ours(function):
                methods[name] = function
    return methods


def _offers() -> Iterator[tuple[str, Any]]:
    for path, file in MODULES.items():
        module = importlib.import_module(path)
        for name in getattr(module, "__all__", None) or _defined_in(file) & vars(module).keys():
            if not (inspect.ismodule(value := getattr(module, name)) and value.__name__ == f"{path}.{name}"):
                yield f"{path}.{name}", value


def _defined_in(file: Path) -> set[str]:
    """What it assigns, or hands on by `import name as name`, without a leading underscore."""
    source = file.read_text()
    assigned = [
        each.get_name() for each in symtable.symtable(source, file.name, "exec").get_symbols() if each.is_assigned()
    ]
    return {name for name in (*assigned, *re.findall(r"import (\w+) as \1\b", source)) if not name.startswith("_")}
