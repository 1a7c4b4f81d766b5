"""Write one Python dict for each kernel of a torch.profiler trace, a line each, in launch order."""

import argparse
from collections.abc import Sequence

from apex.pyprof._command import rows_or_exit
from apex.pyprof._dict_format import dict_lines
from apex.pyprof._output import note, print_lines


def main(argv: Sequence[str] | None = None) -> None:
    """The command, with these arguments or else the process's. Bad input raises SystemExit."""
    parser = argparse.ArgumentParser(prog="python -m apex.pyprof.parse", description=__doc__)
    parser.add_argument("file", metavar="FILE", help="a trace, gzipped or not")
    rows = rows_or_exit(parser.parse_args(argv).file)
    if rows:
        note(f"writing {len(rows):,} rows.")
    print_lines(dict_lines(rows))
