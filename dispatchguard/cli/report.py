"""Show saved reports, merged into one."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from dispatchguard._util import user_path
from dispatchguard.errors import GuardError

if TYPE_CHECKING:
    from dispatchguard.report import Report
    from dispatchguard.report.files import Saved


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="from DISPATCHGUARD_REPORT or audit --json")
    parser.add_argument("--all", action="store_true", help="show every row of a long table")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def main(arguments: argparse.Namespace) -> int:
    from dispatchguard.report.files import load

    by_target: dict[str | None, list[Saved]] = {}
    paths = [user_path(name, "report") for name in arguments.files]
    for path in {path.resolve(): path for path in paths}.values():  # patterns may overlap
        saved = load(path)
        by_target.setdefault(saved.target, []).append(saved)
    reports = [
        _merged_runs(files) if target is None else _merged_audits(target, files) for target, files in by_target.items()
    ]
    if not arguments.json:
        print("\n\n".join(report.text(whole=arguments.all) for report in reports))
    elif len(reports) == 1:
        print(json.dumps(reports[0].to_dict(), indent=2))
    else:
        raise GuardError("--json makes one report: name only runs, or only audits for one target")
    return 0


def _merged_runs(files: list[Saved]) -> Report:
    from dispatchguard.report import Report

    report = Report()
    for saved in files:
        report.merge(saved.events, saved.notes, saved.elapsed, saved.evidence, saved.overhead)
    return report


def _merged_audits(target: str, files: list[Saved]) -> Report:
    from dispatchguard.graphs.export.report import AuditReport  # this alone needs torch

    report = AuditReport(target)
    for saved in files:
        report.add_saved(saved)
    return report
