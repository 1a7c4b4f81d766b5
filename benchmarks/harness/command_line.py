"""The command line that every benchmark has."""

import argparse
import os
import re
import shlex
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from benchmarks.harness.catalog import PARTIAL_RESULTS, RESULTS


class Request(NamedTuple):
    command: str  # which repeats the run, without this machine's paths
    file: Path
    only: str
    options: dict[str, Any]
    is_partial: bool  # some cases, some implementations, or other settings than the docs describe


def read(script: ModuleType, defaults: dict[str, Any]) -> Request:
    """Each of `defaults` becomes an option of its type. A list is given with commas, and `impls` is `--with`."""
    module, ranks = script.__spec__.name, os.environ.get("LOCAL_WORLD_SIZE")
    program = f"torchrun --nproc-per-node {ranks} -m {module}" if ranks else f"python -m {module}"
    parser = argparse.ArgumentParser(program, None, script.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    where = "default: benchmarks/results or, with any other option, build/benchmarks"
    parser.add_argument("--out", type=Path, metavar="FOLDER", help=where)
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose names hold a match")
    for name, default in defaults.items():
        kind = (lambda words: words.split(",")) if isinstance(default, list) else type(default)
        parser.add_argument(_flag(name), dest=name, type=kind, default=default, help=f"default: {_words(default)}")
    options = vars(parser.parse_args())
    out = options.pop("out")
    changed = {name: value for name, value in options.items() if value != parser.get_default(name)}
    try:
        re.compile(options["only"])
    except re.error as error:
        parser.error(f"--only {options['only']!r} is not a regular expression: {error}")
    if (known := defaults.get("impls")) and not set(options["impls"]) <= set(known):
        parser.error(f"--with {_words(options['impls'])}: choose from {_words(known)}")
    if changed and out and out.resolve() == RESULTS.resolve():
        parser.error(f"benchmarks/results is for whole runs. Drop {_flag(next(iter(changed)))}, or give another --out")
    words = [word for name, value in changed.items() for word in (_flag(name), _words(value))]
    file = (out or (PARTIAL_RESULTS if changed else RESULTS)) / f"{module.rpartition('.')[2]}.json"
    return Request(f"{program} {shlex.join(words)}".strip(), file, options.pop("only"), options, bool(changed))


def _flag(name: str) -> str:
    return "--with" if name == "impls" else f"--{name}"


def _words(value: Any) -> str:
    return ",".join(value) if isinstance(value, list) else value.name if isinstance(value, Path) else str(value)
