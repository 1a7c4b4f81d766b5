"""Runs an unchanged script under the profiler, in the place of nvprof."""

import argparse
import contextlib
import os
import re
import runpy
import sys
from collections.abc import Sequence

from apex.pyprof._capture.session import profile


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m apex.pyprof", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("-o", "--output", default="net.json", help="net.json; .gz compresses; %%q{RANK} is a variable, %%p the process")
    add("-f", action="store_true", help=argparse.SUPPRESS)  # nvprof's flag for overwriting, which always happens
    add("--profile-from-start", choices=["on", "off"], default="on", help="off: wait for torch.cuda.profiler.start()")
    add("--no-stacks", action="store_true", help="leave out source lines, which slow the host most")
    add("--no-modules", action="store_true", help="leave out the attribute paths of layers")
    add("-m", dest="is_module", action="store_true", help="the script is a module's name")
    add("command", nargs=argparse.REMAINDER, metavar="script.py ...", help="the script and its arguments")
    return parser


def _expand(field: re.Match[str]) -> str:
    if field[1] is None:
        return str(os.getpid())
    if field[1] not in os.environ:
        sys.exit(f"error: the output's name needs the environment variable {field[1]}, which is not set.")
    return os.environ[field[1]]


def main(argv: Sequence[str] | None = None) -> None:
    """The command, with these arguments or else the process's. It runs the script in this process."""
    parser = _parser()
    options = parser.parse_args(argv)
    command = options.command[options.command[:1] == ["--"] :]
    if not command:
        parser.error("name the script to run")
    script, output = command[0], re.sub(r"%q\{(\w+)\}|%p", _expand, options.output)
    if not options.is_module:
        if not os.path.isfile(script):
            sys.exit(f"error: there is no script {script!r}.")
        if os.path.realpath(script) == os.path.realpath(output):
            sys.exit(f"error: the trace would overwrite the script {script!r}.")
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    sys.argv = command
    settings = {"stacks": not options.no_stacks, "modules": not options.no_modules}
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(profile(output, from_start=options.profile_from_start == "on", **settings))
        except OSError as error:
            sys.exit(f"error: {error}")
        if options.is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    print(f"Wrote {output}. Read it with: python -m apex.pyprof.prof {output} --summary op --advise", file=sys.stderr)


if __name__ == "__main__":
    main()
