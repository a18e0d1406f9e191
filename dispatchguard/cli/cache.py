"""Show, save or clear what the checks have found on this machine."""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dispatchguard._util import printable
from dispatchguard.cli.options import add_device_option, device_or_simulator
from dispatchguard.errors import GuardError

if TYPE_CHECKING:
    from dispatchguard.policy.target import Target


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", metavar="FILE", help="write the faults as a rule file, with a reproduction of each")
    parser.add_argument("--clear", action="store_true", help="forget everything, for every torch release and device")
    add_device_option(parser)


def describe_cache(target: Target) -> Iterator[str]:
    from dispatchguard.report.tables import table_text
    from dispatchguard.verification.machine_cache import MachineCache, folder_for

    if (folder := folder_for(target)) is None:
        yield "cache: off, so each run checks afresh"
        return
    findings = list(MachineCache(folder).findings.values())
    faults = [each for each in findings if each.is_fault]
    healthy = sum(each.kind == "healthy" for each in findings)
    yield printable(f"cache: {folder}")
    yield f"signatures: {healthy} healthy, {len(faults)} faulty, {len(findings) - healthy - len(faults)} not comparable"
    if faults:
        rows = ((f.op.replace("::", "."), f.kind, f.action, f.example or "", f.location) for f in faults)
        yield table_text(("op", "fault", "remedy", "call", "first met at"), rows)


def _save(target: Target, path: str) -> None:
    from dispatchguard.verification.machine_cache import MachineCache, folder_for
    from dispatchguard.verification.observations import Observation
    from dispatchguard.verification.rule_writer import RuleFile

    findings = MachineCache(folder_for(target)).findings.values()
    seen = [
        Observation(each.features, each.kind, "", each.example) for each in findings if each.features and each.example
    ]
    rules = RuleFile(path).write(seen, target, "verify")
    print(printable(f"Wrote {len(rules)} rule{'s' * (len(rules) != 1)} to {path}."))


def _clear() -> None:
    from dispatchguard.verification.machine_cache import root_folder

    root = root_folder()
    # Only our own folders, since DISPATCHGUARD_CACHE may name one that holds other things.
    folders = [path for name in ("mps", "cuda") for path in root.glob(f"{name}-{'[0-9a-f]' * 16}")] if root else []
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
