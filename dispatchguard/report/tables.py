"""Plain-text tables."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from dispatchguard._util import printable
from dispatchguard.report.events import Report


def table_text(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """One line a row, never wrapped or cut, so that the output can be searched."""
    table = Table(*headers, box=box.ASCII2, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def report_text(report: Report) -> str:
    events = report.events
    if not events:
        return "dispatchguard: no interventions"
    rows = [
        (e.op, e.action, e.rule, e.count, decimal(e.bytes_moved) if e.bytes_moved else "-", e.location) for e in events
    ]
    total = sum(event.count for event in events)
    reasons = dict.fromkeys(f"{event.rule}: {event.reason}" for event in events)
    return "\n".join(
        [
            f"dispatchguard: {total} intervention{'s' * (total != 1)}",
            table_text(("op", "action", "rule", "count", "moved", "location"), rows),
            "",
            *map(printable, (*reasons, *report.notes)),
        ]
    )
