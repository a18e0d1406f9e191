"""What a report shows and in which order, for text and HTML alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dispatchguard._util import printable
from dispatchguard.report.costs import Cost, by_line, cost_of, share
from dispatchguard.report.events import FAULTS_FOUND, Event

MOST_ROWS = 20
_MOST_LINES = 5


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]


class Page(NamedTuple):
    headline: str
    tables: Sequence[Table] = ()
    remarks: Sequence[str] = ()


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def seconds_text(seconds: float) -> str:
    return f"{seconds:.4f}" if seconds else "-"


def page_of(events: Sequence[Event], notes: Sequence[str], elapsed: float | None, whole: bool) -> Page:
    if not events:
        return Page("no interventions", remarks=notes)
    events = sorted(events, key=lambda event: cost_of([event]), reverse=True)
    lines = by_line(events)
    total = cost_of(events)
    headline = counted(total.calls, "intervention")
    if total.seconds:
        headline += f" took {total.seconds:.3f} s"
        headline += f", {share(total.seconds, elapsed):.0%} of {elapsed:.3f} s" if elapsed else ""
        headline += f"; the costliest line is {printable(lines[0][0].location)}"
    shown: list[Event] = []
    hidden: list[Event] = []
    for rank, event in enumerate(events):
        # These matter however little time they took.
        is_alarming = event.action == "reject" or event.rule in FAULTS_FOUND
        (shown if whole or rank < MOST_ROWS or is_alarming else hidden).append(event)
    tables = [_events_table(shown, hidden)]
    if 1 < len(lines) < len(events):  # a library spreads one line's cost over many rows
        tables.insert(0, _lines_table(lines, len(lines) if whole else _MOST_LINES))
    reasons = {f"{event.rule}: {event.reason}": event.rule for event in shown}
    unexplained = {event.rule: event.reason for event in reversed(hidden) if event.rule not in reasons.values()}
    return Page(headline, tables, [*reasons, *(f"{rule}: {reason}" for rule, reason in unexplained.items()), *notes])


def _lines_table(lines: list[list[Event]], most: int) -> Table:
    groups = [(line[0].location, line) for line in lines[:most]]
    if rest := lines[most:]:
        groups.append((f"({len(rest)} more)", [event for line in rest for event in line]))
    rows = [(name, *_cells(cost_of(events)), len({event.op for event in events})) for name, events in groups]
    return Table(("location", "seconds", "count", "moved", "ops"), rows)


def _events_table(shown: list[Event], hidden: list[Event]) -> Table:
    headers = ("location", "seconds", "count", "moved", "op", "action", "rule", "library")
    rows = [(e.location, *_cells(cost_of([e])), e.op, e.action, e.rule, e.library) for e in shown]
    if hidden:
        rows.append((f"({len(hidden)} more)", *_cells(cost_of(hidden)), "", "", "", ""))
        rows.append(("(total)", *_cells(cost_of(shown + hidden)), "", "", "", ""))
    if any(event.library for event in shown):
        return Table(headers, rows)
    return Table(headers[:-1], [row[:-1] for row in rows])


def _cells(cost: Cost) -> tuple[str, int, str]:
    from rich.filesize import decimal  # not at start-up

    return seconds_text(cost.seconds), cost.calls, decimal(cost.bytes_moved) if cost.bytes_moved else "-"
