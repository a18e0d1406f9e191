"""Interventions, counted by op, rule and source line."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from dispatchguard._util import fork_safe_lock
from dispatchguard.errors import GuardError

FORMAT = 1
MAX_EVENTS = 10_000
ELSEWHERE = ("(other lines)", 0)
_DETOURS_WORTH_A_NOTE = 100

Location = tuple[str, int]

_lock = fork_safe_lock()


@dataclass
class Event:
    op: str
    rule: str
    action: str
    reason: str
    location: str  # "file.py:12"
    file: str = ""  # the whole path
    count: int = 0
    bytes_moved: int = 0
    details: dict[str, Any] = field(default_factory=dict)


class Report:
    def __init__(self) -> None:
        self._events: dict[tuple[str, str, str, Location], Event] = {}
        self._entries: dict[str, str] = {}
        self.device_jobs: Callable[[], int] = int  # how many calls ran on the device untouched
        self.rule_writer: Callable[[str | os.PathLike[str]], None] | None = None  # set by a guard that checks

    @property
    def events(self) -> list[Event]:
        """In order of first occurrence."""
        with _lock:
            return list(self._events.values())

    def record(
        self, op: str, rule: str, action: str, reason: str, where: Location, bytes_moved: int = 0, count: int = 1
    ) -> Event:
        with _lock:
            if (event := self._events.get((op, rule, action, where))) is None:
                if len(self._events) >= MAX_EVENTS:  # generated code can have no end of lines
                    where = ELSEWHERE
                file, line = where
                location = f"{os.path.basename(file)}:{line}" if line else file
                event = self._events.setdefault(
                    (op, rule, action, where), Event(op, rule, action, reason, location, file)
                )
            event.count += count
            event.bytes_moved += bytes_moved
            return event

    def note_entry(self, dtype: str, event: Event) -> None:
        self._entries.setdefault(dtype, f"{dtype} first reached the device at {event.location}, in {event.op}.")

    @property
    def notes(self) -> list[str]:
        """Advice: where an unsupported dtype came in, and whether the device is worth using at all."""
        notes = list(self._entries.values())
        detours = sum(event.count for event in self.events if event.action == "cpu")
        if detours >= _DETOURS_WORTH_A_NOTE and detours > (native := self.device_jobs()):
            notes.append(
                f"{detours} of {detours + native} ops ran on the CPU, one detour each: "
                'device="cpu" would probably be faster.'
            )
        return notes

    def clear(self) -> None:
        with _lock:
            self._events, self._entries = {}, {}

    def to_dict(self) -> dict[str, Any]:
        events = [{key: value for key, value in asdict(event).items() if value != {}} for event in self.events]
        return {"version": FORMAT, "events": events} | ({"notes": notes} if (notes := self.notes) else {})

    def save_rules(self, path: str | os.PathLike[str]) -> None:
        """Writes what `verify` has found as a rule file. A file that was there is kept as `NAME.bak`."""
        if self.rule_writer is None:
            raise GuardError(f"cannot write {path}: rules come from a guard with verify=True, on a device that exists")
        self.rule_writer(path)

    def __str__(self) -> str:
        from dispatchguard.report.tables import report_text

        return report_text(self)
