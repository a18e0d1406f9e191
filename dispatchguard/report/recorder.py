"""Enters each intervention in the reports, and logs the first CPU fallback and the first fault of each op."""

from __future__ import annotations

import logging
from contextlib import suppress

import torch

from dispatchguard._util import printable
from dispatchguard.policy.ops.call import dtype_name
from dispatchguard.policy.rules.schema import DtypeGap, Entry
from dispatchguard.report.events import FAULTS_FOUND, Event
from dispatchguard.report.location import users_line
from dispatchguard.report.report import Report

log = logging.getLogger("dispatchguard")


class Recorder:
    """Enters each intervention in a guard's reports, at the user's line. It logs only the first, as loops repeat."""

    def __init__(self, *reports: Report) -> None:
        self.reports = reports
        self._logged: set[str] = set()  # ops and rule ids
        self._faulty_ops: set[str] = set()

    def note_device_use(self) -> None:
        """Starts the clock that the interventions' time is a share of. Later calls change nothing."""
        for report in self.reports:
            report.note_device_use()

    def record(
        self,
        op: str,
        entry: Entry,
        action: str,
        detail: str = "",
        bytes_moved: int = 0,
        made: torch.dtype | None = None,
        seconds: float = 0.0,
    ) -> None:
        """`made` is the dtype of a result that the device cannot compute in.

        This runs for every op of a float64 chain, and from `__del__` at interpreter exit, when nothing can be imported.
        """
        if not self.reports:
            return
        where, library = users_line()
        reason = f"{entry.reason} {detail}" if detail else entry.reason
        for report in self.reports:
            event = report.record(op, entry.id, action, reason, where, bytes_moved, seconds, library)
            if event.count == 1:
                _note_first(report, event, made)
        if entry.id in FAULTS_FOUND:
            if op not in self._faulty_ops:
                self._faulty_ops.add(op)
                _log(logging.WARNING, f"{op} is faulty on the device, first at {event.location} [{entry.id}]. {reason}")
        elif action == "cpu" and op not in self._logged:
            # One float64 tensor sends dozens of ops to the CPU, and one warning says it all.
            level = logging.INFO if isinstance(entry, DtypeGap) and entry.id in self._logged else logging.WARNING
            self._logged |= {op, entry.id}
            _log(level, f"{op} runs on the CPU, first at {event.location} [{entry.id}]. {reason}")


def _note_first(report: Report, event: Event, made: torch.dtype | None) -> None:
    place = f"{event.location}, in {event.op}" + (f" ({event.library})" if event.library else "")
    if event.action == "float32":
        report.add_note("lowered", f"float64 was first lowered to float32 at {place}.")
    elif made is not None:
        report.add_note(dtype_name(made), f"{dtype_name(made)} first reached the device at {place}.")


def _log(level: int, message: str) -> None:
    with suppress(Exception):  # the op is done; a handler that imports or opens a file fails at interpreter exit
        log.log(level, "dispatchguard: %s", printable(message))
