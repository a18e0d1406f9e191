"""Show, save or clear what the checks have found on this machine."""

from __future__ import annotations

import argparse
import shutil
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dispatchguard._util import printable
from dispatchguard.cli.options import add_device_option, device_or_simulator
from dispatchguard.errors import GuardError

if TYPE_CHECKING:
    from dispatchguard.policy.target import Target


_OUR_FILES = {"running", "faults.jsonl", "passes.jsonl", "findings.jsonl"}  # the last from release 0.2


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", metavar="FILE", help="write the faults as a rule file, with a reproduction of each")
    parser.add_argument("--clear", action="store_true", help="forget everything, for every torch release and device")
    add_device_option(parser)


def describe_cache(target: Target) -> Iterator[str]:
    from dispatchguard.report.tables import table_text
    from dispatchguard.verification.findings import Findings, folder_for

    if (folder := folder_for(target)) is None:
        yield "cache: off, so each run checks afresh"
        return
    findings = Findings(folder)
    faults = list(findings.faults.values())
    classes = [each for key, each in findings.passes.items() if key == each.key and key not in findings.faults]
    uncompared = Counter((each.op, each.reason) for each in classes if each.reason)
    healthy = sum(each.kind == "healthy" for each in classes)
    yield printable(f"cache: {folder}")
    yield f"kinds of call: {healthy} healthy, {len(faults)} faulty, {uncompared.total()} not compared"
    if faults:
        rows = ((f.op.replace("::", "."), f.kind, f.action, f.example or "", f.location) for f in faults)
        yield table_text(("op", "fault", "remedy", "call", "first met at"), rows)
    if uncompared:
        reasons = ((op.replace("::", "."), count, reason) for (op, reason), count in sorted(uncompared.items()))
        yield table_text(("not compared", "kinds", "because"), reasons)


def _save(target: Target, path: str) -> None:
    from dispatchguard.verification.findings import Findings, folder_for
    from dispatchguard.verification.observations import Observation
    from dispatchguard.verification.rule_writer import RuleFile

    findings = Findings(folder_for(target))
    known = (*findings.passes.values(), *findings.faults.values())
    seen = {id(f): Observation(f.features, f.kind, "", f.example) for f in known if f.features and f.example}
    rules = RuleFile(path).write(seen.values(), target, "verify")
    print(printable(f"Wrote {len(rules)} rule{'s' * (len(rules) != 1)} to {path}."))


def _clear() -> None:
    from dispatchguard.verification.findings import root_folder

    root = root_folder()
    # Only our own folders, since DISPATCHGUARD_CACHE may name one that holds other things.
    named = root.glob(f"*-{'[0-9a-f]' * 16}") if root else ()
    folders = [path for path in named if path.is_dir() and {each.name for each in path.glob("[!.]*")} <= _OUR_FILES]
    try:
        for folder in folders:
            shutil.rmtree(folder)
    except OSError as error:
        raise GuardError(f"cannot clear {folder}: {error.strerror}") from None
    print(printable(f"Cleared {root}." if folders else "There is nothing to clear."))


def main(arguments: argparse.Namespace) -> int:
    if arguments.save:
        _save(device_or_simulator(arguments.device), arguments.save)
    if arguments.clear:
        _clear()
    if not arguments.save and not arguments.clear:
        print(*describe_cache(device_or_simulator(arguments.device)), sep="\n")
    return 0
