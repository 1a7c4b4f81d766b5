"""What each line of a function reads and writes, as far as its instructions tell."""

import collections
import dataclasses
import dis
import functools
import types

_WRITES = frozenset({"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"})
_JOINS_TEXT = frozenset({"BUILD_STRING", "BINARY_OP", "BINARY_ADD", "BINARY_MODULO"})


@dataclasses.dataclass
class Line:
    names: set[str] = dataclasses.field(default_factory=set)  # of attributes, and text that `getattr` may be given
    globals: set[str] = dataclasses.field(default_factory=set)
    variables: set[str] = dataclasses.field(default_factory=set)
    imports: set[str] = dataclasses.field(default_factory=set)
    written: str | None = None  # an attribute or variable that outlives the call
    sets_global: bool = False
    may_build_name: bool = False
    compares_identity: bool = False


@functools.lru_cache(maxsize=4096)
def lines_of(code: types.CodeType) -> dict[int | None, Line]:
    numbers = {offset: number for start, end, number in code.co_lines() for offset in range(start, end, 2)}
    lines: dict[int | None, Line] = collections.defaultdict(Line)
    for instruction in dis.get_instructions(code):
        line, name, value = lines[numbers.get(instruction.offset)], instruction.opname, instruction.argval
        if name in _WRITES or (name in ("STORE_DEREF", "DELETE_DEREF") and value in code.co_freevars):
            line.written = value
        elif name == "IMPORT_NAME":
            line.imports.add(value)
        elif name == "LOAD_GLOBAL":
            line.globals.add(value)
        elif name.startswith("LOAD") and instruction.opcode in (*dis.haslocal, *dis.hasfree):
            line.variables.update(value if isinstance(value, tuple) else (value,))
        elif instruction.opcode in dis.hasname or (name == "LOAD_CONST" and isinstance(value, str)):
            line.names.add(value)
        line.sets_global |= name in ("STORE_GLOBAL", "DELETE_GLOBAL")
        line.may_build_name |= name in _JOINS_TEXT or value in ("format", "join")
        line.compares_identity |= name == "IS_OP"
    return lines
