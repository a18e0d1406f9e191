"""The `dispatchguard` command.

Each subcommand is a module with `configure(parser)` and `main(arguments)`. They import torch inside `main`, so that
`--help` and a mistyped option are answered at once.
"""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module

from dispatchguard._util import printable
from dispatchguard.errors import GuardError

COMMANDS = ("run", "diagnose", "report", "rules", "explain", "doctor", "cache", "audit", "probe")
USAGE_ERROR = 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dispatchguard", description="Guard PyTorch code on Apple's MPS backend.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        command = import_module(f"dispatchguard.cli.{name}")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        subparser.set_defaults(command=command.main)
        command.configure(subparser)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and "script" not in arguments:  # a user's program keeps its own
        sys.stdout.reconfigure(errors="backslashreplace")  # a rule's text may not fit the terminal's encoding
    try:
        outcome = arguments.command(arguments)
    except GuardError as error:
        print(f"dispatchguard: {printable(str(error))}", file=sys.stderr)
        return USAGE_ERROR
    # A user's program is started out here, so that its own errors keep their tracebacks.
    return outcome() if callable(outcome) else outcome
