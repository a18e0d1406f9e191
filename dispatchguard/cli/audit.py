"""List what a target cannot run in an exported program."""

from __future__ import annotations

import argparse
import json
import logging
import os

from dispatchguard._util import user_path
from dispatchguard.cli.options import add_rule_options, add_target_options, target_facts
from dispatchguard.errors import GuardError

UNSUPPORTED = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", help="a .pt2 file from torch.export.save; loading one can run code, as pickle does")
    parser.add_argument("--target", required=True, help="executorch-metal or executorch-vulkan")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    add_rule_options(parser)
    add_target_options(parser, "the machine that will run the program")
    parser.epilog = "Exits with 0 if every node is supported, 1 if some node is not, and 2 on an error."


def main(arguments: argparse.Namespace) -> int:
    from dispatchguard.graphs.export import programs
    from dispatchguard.graphs.export.audit import audit
    from dispatchguard.graphs.export.targets import ExportTarget

    # First, since a mistake here should not wait for gigabytes to load.
    target = ExportTarget(arguments.target, arguments.rules or (), arguments.ignore or (), **target_facts(arguments))
    path = user_path(arguments.program, "audit")
    if os.path.exists(path) and not os.path.isfile(path):  # zipfile would read a device such as /dev/zero without end
        raise GuardError(f"cannot read {arguments.program}: it is not a regular file")
    logging.getLogger("torch.export").setLevel(logging.ERROR)  # it logs a traceback for each format that it tries
    report = audit(programs.load(path), target=target)
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    return UNSUPPORTED if report.events else 0
