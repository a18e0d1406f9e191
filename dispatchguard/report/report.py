"""The events of a guard, with the time that they are a share of."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

from dispatchguard._util import fork_safe_lock
from dispatchguard.errors import GuardError
from dispatchguard.report import costs, layout
from dispatchguard.report.events import ELSEWHERE, MAX_EVENTS, Event, Location
from dispatchguard.report.evidence import Checks, Evidence, total

FORMAT = 1

lock = fork_safe_lock()


class Report:
    """What a guard did: each place where it stepped in, why, and at what cost.

    Read it from ``Guard.report``. It prints as a table, also in a notebook, with the costliest line first, since that
    is the one to change. It is live: the guard goes on adding to it.

    Example::

        >>> with dispatchguard.guard() as guard:
        ...     sines = torch.ones(3, device="mps").double().sin()
        >>> print(guard.report)
        dispatchguard: ... interventions ...aten.sin.default...
    """

    def __init__(self) -> None:
        self._events: dict[Hashable, Event] = {}
        self._notes: dict[str, str] = {}  # by topic
        self._started: float | None = None
        self._stopped_after: float | None = None
        self._first_call = 0  # the process's count of intercepted calls when the clock started,
        self._last_call: int | None = None  # and when it stopped
        self._others_check_seconds = 0.0  # guards with the same options share their checks
        self._last_check_seconds: float | None = None  # when the clock stopped
        self._saved_overhead = costs.Overhead()
        self._checks: list[Checks] = []  # of the guards that write to this report
        self._saved_evidence: list[Evidence] = []  # of reports that were merged or copied

    @property
    def events(self) -> list[Event]:
        """A list of :class:`Event`, in order of first occurrence."""
        with lock:
            return list(self._events.values())

    @property
    def evidence(self) -> Evidence:
        """How many kinds of call were ``compared`` with the CPU, and how many could not be (``uncompared``)."""
        return total([*self._saved_evidence, *(each.evidence for each in self._checks)])

    @property
    def overhead(self) -> costs.Overhead:
        """Roughly what the guard itself cost: the ``calls`` that it looked at, and the ``seconds`` that this took."""
        last = costs.calls_so_far() if self._last_call is None else self._last_call
        calls = 0 if self._started is None else last - self._first_call
        return self._saved_overhead.plus(costs.Overhead.of(calls, self._own_check_seconds()))

    def _all_check_seconds(self) -> float:
        return sum(each.evidence.seconds for each in self._checks)

    def _own_check_seconds(self) -> float:
        last = self._all_check_seconds() if self._last_check_seconds is None else self._last_check_seconds
        return last - self._others_check_seconds if self._checks else 0.0

    def add_checks(self, checks: Checks) -> None:
        """For the guard's own use: has ``evidence`` and :meth:`save_rules` draw on these checks too."""
        if checks not in self._checks:
            self._checks.append(checks)
            self._others_check_seconds += checks.evidence.seconds

    @property
    def notes(self) -> list[str]:
        """Remarks as a list of strings: where an unsupported dtype came in, and advice."""
        return self._notes_after(self.elapsed)

    def _notes_after(self, elapsed: float | None) -> list[str]:
        return [*self._notes.values(), *costs.advice(self.events, elapsed)]

    @property
    def elapsed(self) -> float | None:
        """Seconds from the first use of the device until now, or until the guard ended. None if that is not known."""
        if self._started is None or self._stopped_after is not None:
            return self._stopped_after
        return perf_counter() - self._started

    def note_device_use(self, seconds_ago: float = 0.0) -> None:
        """For the guard's own use: starts the clock of ``elapsed``, unless it has started."""
        if self._started is None:
            self._started, self._first_call = perf_counter() - seconds_ago, costs.calls_so_far()

    def stop_clock(self) -> None:
        """For the guard's own use: holds ``elapsed`` where it is, as the guard ends."""
        if self._started is not None:
            self._stopped_after, self._last_call = perf_counter() - self._started, costs.calls_so_far()
            self._last_check_seconds = self._all_check_seconds()

    def resume_clock(self) -> None:
        """For the guard's own use: lets ``elapsed`` run again, as the guard is entered again."""
        if self._last_call is not None:
            self._first_call += costs.calls_so_far() - self._last_call  # those of other guards
        self._others_check_seconds = self._all_check_seconds() - self._own_check_seconds()
        self._stopped_after = self._last_call = self._last_check_seconds = None

    def record(
        self,
        op: str,
        rule: str,
        action: str,
        reason: str,
        where: Location,
        bytes_moved: int = 0,
        seconds: float = 0.0,
        library: str = "",
    ) -> Event:
        """For the guard's own use: counts one intervention, and returns the event that it was added to."""
        with lock:
            if (event := self._events.get((op, rule, action, where, library))) is None:
                self.note_device_use(seconds)
                if len(self._events) >= MAX_EVENTS:  # generated code can have no end of lines
                    where, library = ELSEWHERE, ""
                new = Event.at(where, op, rule, action, reason, library)
                event = self._events.setdefault((op, rule, action, where, library), new)
            event.count += 1
            event.bytes_moved += bytes_moved
            event.seconds += seconds
            return event

    def add_note(self, topic: str, text: str) -> None:
        """Adds ``text`` to ``notes``, unless there is already a note on this ``topic``."""
        self._notes.setdefault(topic, text)

    def merge(
        self,
        events: Iterable[Event],
        notes: Iterable[str],
        elapsed: float | None,
        evidence: Mapping[str, Any] | None = None,
        overhead: Mapping[str, Any] | None = None,
    ) -> None:
        """Adds a saved report to those merged so far. Advice is dropped, since it is worked out for the whole."""
        events = list(events)
        if overhead:
            saved = costs.Overhead(*(overhead.get(name, 0) for name in costs.Overhead._fields))
            self._saved_overhead = self._saved_overhead.plus(saved)
        self._saved_evidence += [Evidence(*(evidence.get(name, 0) for name in Evidence._fields))] if evidence else []
        if (self._events and self._stopped_after is None) or (events and elapsed is None):
            self._stopped_after = None  # a share of only some of the runs would mislead
        elif elapsed is not None:
            self._stopped_after = (self._stopped_after or 0.0) + elapsed
        for event in events:
            key = event.op, event.rule, event.action, event.file, event.location, event.library
            merged = self._events.setdefault(key, replace(event, count=0, bytes_moved=0, seconds=0.0))
            merged.seconds, merged.count, merged.bytes_moved = costs.cost_of([merged, event])
        self._notes |= {note: note for note in notes if note not in costs.ADVICE}

    def clear(self) -> None:
        """Forgets the events and notes so far, and restarts the clock, as after a warm-up.

        Example::

            >>> with dispatchguard.guard() as guard:
            ...     sines = torch.ones(3, device="mps").double().sin()
            >>> guard.report.clear()
            >>> guard.report.events
            []
        """
        with lock:
            self._events, self._notes, self._stopped_after = {}, {}, None
            self._started = None if self._started is None else perf_counter()
            self._first_call, self._last_call, self._saved_overhead = costs.calls_so_far(), None, costs.Overhead()
            self._others_check_seconds, self._last_check_seconds = self._all_check_seconds(), None

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as plain data. Saved as JSON, it is what ``dispatchguard report`` reads.

        Returns:
            A dict with ``version`` and ``events``, and where there are any, ``notes``, ``elapsed``, ``evidence`` and
            ``overhead``.

        Example::

            >>> dispatchguard.guard().report.to_dict()
            {'version': 1, 'events': []}
        """
        document = {"version": FORMAT, "events": [event.to_dict() for event in self.events]}
        elapsed = self.elapsed
        evidence = self.evidence._asdict() if any(self.evidence) else None
        optional = {"notes": self._notes_after(elapsed), "elapsed": elapsed, "evidence": evidence}
        optional["overhead"] = overhead._asdict() if (overhead := self.overhead).calls else None
        return document | {key: value for key, value in optional.items() if value}

    def save_rules(self, path: str | os.PathLike[str]) -> None:
        """Writes the faults that comparing with the CPU has found as a rule file, for the ``rules`` of :func:`guard`.

        Args:
            path: the TOML file to write. One that was there is kept as ``NAME.bak``.

        Raises:
            GuardError: if the guard has compared nothing, as with ``verify=False`` or without the device.

        Example::

            >>> with dispatchguard.guard(verify=True) as guard:
            ...     sums = torch.ones(3, device="mps").cumsum(0)
            >>> guard.report.save_rules("found.toml")
            >>> later = dispatchguard.guard(rules="found.toml")
        """
        if not self._checks:
            raise GuardError(
                f"cannot write {path}: rules come from a guard on a device that exists, without verify=False"
            )
        self._checks[-1].save_rules(path, self._checks)

    def page(self, whole: bool = False) -> layout.Page:
        """Returns the headline, tables and notes that both the text and the HTML are made from."""
        elapsed = self.elapsed
        notes = self._notes_after(elapsed) + [str(self.evidence)] * bool(self._checks or any(self.evidence))
        if (overhead := self.overhead).calls:
            notes.append(overhead.text(self._own_check_seconds(), elapsed))
        return layout.page_of(self.events, notes, elapsed, whole)

    def text(self, whole: bool = False) -> str:
        """Returns the report as text, as ``str`` does.

        Args:
            whole: show every row of a long table.
        """
        from dispatchguard.report.tables import page_text  # rich is slow to import

        return page_text(self.page(whole))

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.page().headline}>"

    def _repr_html_(self) -> str:
        from dispatchguard.report.tables import page_html

        return page_html(self.page())

    def __getstate__(self) -> dict[str, Any]:
        """A copy is plain data: its clock stands still, and it has no guard to write rules from."""
        with lock:
            events = {key: replace(event) for key, event in self._events.items()}
            data = {"_events": events, "_notes": dict(self._notes), "_started": None, "_stopped_after": self.elapsed}
        return vars(self) | data | {"_checks": [], "_saved_evidence": [self.evidence], "_saved_overhead": self.overhead}
