"""Tables and pages as plain text and as HTML. Users' text stays text in both."""

from __future__ import annotations

import html
import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dispatchguard._util import printable
from dispatchguard.report.layout import Page


def table_text(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """One line a row, never wrapped or cut, so that the output can be searched."""
    table = Table(*headers, box=box.ASCII2, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def page_text(page: Page) -> str:
    blocks = [table_text(*table) for table in page.tables] + ["\n".join(map(printable, page.remarks))]
    body = "\n\n".join(filter(None, blocks))
    return f"dispatchguard: {printable(page.headline)}\n{body}".rstrip("\n")


def page_html(page: Page) -> str:
    parts = [_element("p", f"dispatchguard: {page.headline}")]
    for headers, rows in page.tables:
        lines = [[_element("th", cell) for cell in headers], *([_element("td", cell) for cell in row] for row in rows)]
        parts += ["<table>", *(f"<tr>{''.join(line)}</tr>" for line in lines), "</table>"]
    parts += [_element("p", remark) for remark in page.remarks]
    # Without these classes, a notebook typesets what stands between two dollar signs.
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *parts, "</div>"])


def _element(tag: str, content: object) -> str:
    return f'<{tag} style="text-align: left">{html.escape(printable(str(content)))}</{tag}>'
