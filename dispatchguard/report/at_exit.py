"""Writes the file that DISPATCHGUARD_REPORT names, with the interventions of every guard in the process."""

from __future__ import annotations

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
from functools import cache
from pathlib import Path

from dispatchguard.errors import GuardError
from dispatchguard.report.events import Report

# Tells child processes that the file is taken.
_OWNER = "DISPATCHGUARD_REPORT_OWNER"


def requested_reports() -> list[Report]:
    path = os.environ.get("DISPATCHGUARD_REPORT", "").strip()
    return [_report_file(path).report] if path else []


class _ReportFile:
    def __init__(self, path: Path) -> None:
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise GuardError(f"DISPATCHGUARD_REPORT: cannot write {path}; name a file in a folder that exists")
        self.report = Report()
        self._path = path
        self._rank = os.environ.get("RANK", "") if os.environ.get("RANK", "").isdigit() else ""
        # Each rank under torchrun owns a file, although the launcher came first.
        if os.environ.get(_OWNER, "").partition(" ")[2] != f"{self._rank} {path}":
            os.environ[_OWNER] = f"{os.getpid()} {self._rank} {path}"
        self._owner = os.environ[_OWNER].partition(" ")[0]
        atexit.register(self.write)
        os.register_at_fork(after_in_child=self.report.clear)
        # A forked worker leaves through os._exit, which skips atexit.
        multiprocessing.util.register_after_fork(self, _ReportFile._write_when_the_worker_ends)
        if multiprocessing.parent_process() is not None:
            self._write_when_the_worker_ends()

    def _write_when_the_worker_ends(self) -> None:
        multiprocessing.util.Finalize(None, self.write, exitpriority=0)

    def write(self) -> None:
        from dispatchguard.report.files import save

        is_child = self._owner != str(os.getpid()) or multiprocessing.parent_process() is not None
        if is_child and not self.report.events:
            return
        marks = (f".rank{self._rank}" if self._rank else "") + (f".pid{os.getpid()}" if is_child else "")
        path = self._path.with_name(f"{self._path.stem}{marks}{self._path.suffix}")
        try:
            save(self.report, path)
        except (OSError, GuardError) as error:
            problem = f"cannot write {path}: {error.strerror}" if isinstance(error, OSError) else error
            print(f"dispatchguard: {problem}. The report follows.", file=sys.stderr)
            print(self.report, file=sys.stderr)


@cache
def _report_file(path: str) -> _ReportFile:
    return _ReportFile(Path(path).expanduser().absolute())  # absolute, since the program may change directory
