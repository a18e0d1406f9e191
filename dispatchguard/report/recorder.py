"""Enters each intervention in the reports, and logs the first CPU detour of each op."""

from __future__ import annotations

import logging

import torch

from dispatchguard._util import printable
from dispatchguard.policy.ops.call import dtype_name
from dispatchguard.policy.rules.schema import DtypeGap, Entry
from dispatchguard.report.events import Report
from dispatchguard.report.location import users_line

log = logging.getLogger("dispatchguard")


class Recorder:
    def __init__(self, *reports: Report) -> None:
        self.reports = reports
        self._logged: set[str] = set()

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
        """`made` is the dtype of a result that the device cannot compute in."""
        where, reason = users_line(), f"{entry.reason} {detail}" if detail else entry.reason
        for report in self.reports:
            event = report.record(op, entry.id, action, reason, where, bytes_moved)
            if made is not None and event.count == 1:
                report.note_entry(dtype_name(made), event)
        if action == "cpu" and op not in self._logged and self.reports:
            # One float64 tensor sends dozens of ops to the CPU, and one warning says it all.
            level = logging.INFO if isinstance(entry, DtypeGap) and entry.id in self._logged else logging.WARNING
            self._logged |= {op, entry.id}
            message = f"{op} runs on the CPU, first at {event.location} [{entry.id}]. {reason}"
            log.log(level, "dispatchguard: %s", printable(message))
