"""What a process leaves behind: the file that DISPATCHGUARD_REPORT names, and a line if it lost time to the CPU."""

from __future__ import annotations

import atexit
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from dispatchguard._util import printable, user_path
from dispatchguard.errors import GuardError
from dispatchguard.report import costs
from dispatchguard.report.events import Event
from dispatchguard.report.files import save
from dispatchguard.report.live_file import LiveFile
from dispatchguard.report.report import Report, lock

# Tells child processes that the file is taken.
_OWNER = "DISPATCHGUARD_REPORT_OWNER"


def requested_reports() -> list[Report]:
    path = os.environ.get("DISPATCHGUARD_REPORT", "").strip()
    return [_report_file(path)] if path else []


def summarise(report: Report) -> None:
    """At exit, prints one line if CPU fallbacks took a noticeable share of the time."""
    atexit.register(_print_summary, report)
    os.register_at_fork(after_in_child=report.clear)


def summary_line(report: Report) -> str | None:
    fallbacks, elapsed = costs.fallbacks(report.events), report.elapsed
    if not costs.is_noticeable(fallbacks, elapsed):
        return None
    seconds = costs.cost_of(fallbacks).seconds
    cost = (
        f"dispatchguard: {seconds:.1f} s ({costs.share(seconds, elapsed):.0%} of the time) went to ops on the CPU; "
        f"the costliest line is {costs.by_line(fallbacks)[0][0].location}."
    )
    return printable(" ".join([cost, *costs.advice(fallbacks, elapsed)[:1], "`dispatchguard run` shows the report."]))


def _print_summary(report: Report) -> None:
    # Not through the logger's handlers, whose streams may be closed by now.
    if logging.getLogger("dispatchguard").isEnabledFor(logging.WARNING) and (line := summary_line(report)):
        _tell(line)


def _tell(text: object) -> None:
    if sys.stderr is not None:
        with suppress(OSError, ValueError):
            print(text, file=sys.stderr)


def _can_write(path: Path) -> bool:
    if os.path.exists(path):
        return not path.is_dir() and os.access(path, os.W_OK)
    folder = path.resolve().parent  # a link may lead anywhere
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


class _ReportFile(Report):
    """The interventions of every guard in the process."""

    def __init__(self, path: Path) -> None:
        if not _can_write(path):
            raise GuardError(f"DISPATCHGUARD_REPORT: cannot write {path}; name a file in a folder that exists")
        super().__init__()
        self._path = path
        self._live: LiveFile | None = None
        is_stream = str(path.parent) in ("/dev", "/dev/fd") or (path.exists() and not path.is_file())
        self._can_be_live = not is_stream and path.suffix.lower() != ".toml"
        self._rank = os.environ.get("RANK", "") if os.environ.get("RANK", "").isdigit() else ""
        # Each rank under torchrun owns a file, although the launcher came first.
        if os.environ.get(_OWNER, "").partition(" ")[2] != f"{self._rank} {path}":
            os.environ[_OWNER] = f"{os.getpid()} {self._rank} {path}"
        self._owner = os.environ[_OWNER].partition(" ")[0]
        atexit.register(self.write)
        os.register_at_fork(after_in_child=self.clear)
        # A forked worker leaves through os._exit, which skips atexit.
        multiprocessing.util.register_after_fork(self, _ReportFile._write_when_the_worker_ends)
        if multiprocessing.parent_process() is not None:
            self._write_when_the_worker_ends()

    def note_device_use(self, seconds_ago: float = 0.0) -> None:
        super().note_device_use(seconds_ago)
        if not self._is_child():
            self._keep_up(None)

    def record(self, *args: Any, **kwargs: Any) -> Event:
        event = super().record(*args, **kwargs)
        self._keep_up(event)
        return event

    def add_note(self, topic: str, text: str) -> None:
        super().add_note(topic, text)
        self._keep_up(None)

    def clear(self) -> None:
        super().clear()
        if self._live is not None:
            self._live.close()
            self._live = None

    def write(self) -> None:
        path = self._own_path()
        if not self.events and (self._is_child() or (self.elapsed is None and path.exists())):
            return
        try:
            save(self, path)
        except (OSError, GuardError) as error:
            problem = f"cannot write {path}: {error.strerror}" if isinstance(error, OSError) else error
            _tell(f"dispatchguard: {problem}. The report follows.\n{self.text(whole=True)}")

    def _keep_up(self, event: Event | None) -> None:
        with lock:
            if not self._can_be_live:
                return
            try:
                self._live = self._live or LiveFile(self._own_path())
                if event is not None:
                    self._live.update(event)
                elif self._notes:
                    self._live.set_notes(self._notes.values())
            except OSError:
                self._can_be_live = False  # the op must not fail for this; `write` tries again and tells the user

    def _is_child(self) -> bool:
        return self._owner != str(os.getpid()) or multiprocessing.parent_process() is not None

    def _own_path(self) -> Path:
        marks = (f".rank{self._rank}" if self._rank else "") + (f".pid{os.getpid()}" if self._is_child() else "")
        return self._path.with_name(f"{self._path.stem}{marks}{self._path.suffix}")

    def _write_when_the_worker_ends(self) -> None:
        multiprocessing.util.Finalize(None, self.write, exitpriority=0)


@cache
def _report_file(path: str) -> _ReportFile:
    return _ReportFile(user_path(path, "DISPATCHGUARD_REPORT"))
