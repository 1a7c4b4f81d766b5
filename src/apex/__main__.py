"""`python -m apex doctor [--json]`."""

import argparse
import json
import sys

from apex._doctor.report import as_text, examine
from apex._runtime import gate


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m apex")
    commands = parser.add_subparsers(required=True, dest="command")
    doctor = commands.add_parser("doctor", help="check the installation, and say which path each operation takes")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    options = parser.parse_args()
    try:
        gate.backend()
    except ValueError as error:
        parser.exit(2, f"{error}\n")
    report = examine()
    print(json.dumps(report, indent=2) if options.json else as_text(report))
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
