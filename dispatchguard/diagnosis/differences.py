"""What `compare` returns, as text and for a notebook."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dispatchguard._util import printable
from dispatchguard.report.layout import Page, Table
from dispatchguard.report.tables import page_html, page_text

_WIDTH, _HEIGHT, _MARGIN = 640, 220, 44
_DECADES = range(-9, 2)  # zero is drawn at the lowest, and NaN at the highest


class Difference(NamedTuple):
    """How far one submodule's results on the device are from the CPU's, in the worst of its calls."""

    path: str  # as in `named_modules()`; "" is the model itself
    kind: str  # its class
    output: float  # the largest difference, over the CPU's largest magnitude; infinite for a NaN or another shape
    gradient: float | None  # the same, of its inputs and parameters
    is_beyond_rounding: bool
    note: str = ""


@dataclass(frozen=True, repr=False)
class Differences:
    """Each submodule's difference, in the order in which they finished. Index it by a path, or iterate over it.

    Attributes:
        first: the path of the innermost module where the two runs first part beyond rounding. It is ``""`` for the
            model itself, and ``None`` where they agree.
        is_in_backward: whether they part in the gradients only.
    """

    rows: Sequence[Difference]
    first: str | None
    is_in_backward: bool
    device: str

    def __getitem__(self, path: str) -> Difference:
        return {row.path: row for row in self.rows}[path]

    def __iter__(self) -> Iterator[Difference]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return page_text(self._page())

    def _repr_html_(self) -> str:
        return f"{self._plot()}\n{page_html(self._page())}"

    def _page(self) -> Page:
        headline = f"{self.device} and the CPU agree within rounding"
        if self.first is not None:
            where = f"{self.first or 'the model itself'} ({self[self.first].kind})"
            headline = (
                f"{self.device} and the CPU first part in {where}{', in the backward pass' * self.is_in_backward}"
            )
        has_gradients = any(row.gradient is not None for row in self.rows)
        headers = ["module", "class", "output", *["gradient"] * has_gradients, "note"]
        rows = [
            [
                row.path or "(model)",
                row.kind,
                *map(_number, (row.output, row.gradient)[: 1 + has_gradients]),
                self._note(row),
            ]
            for row in self.rows
        ]
        return Page(
            headline, [Table(headers, rows)], ["Each figure is the largest difference over the largest magnitude."]
        )

    def _note(self, row: Difference) -> str:
        mark = "<- first" if row.path == self.first else "beyond rounding" * row.is_beyond_rounding
        return "; ".join(filter(None, (mark, row.note)))

    def _plot(self) -> str:
        """The difference by depth, on a log scale."""
        parts = [_text(_WIDTH / 2, _HEIGHT - 6, "modules, in the order in which they finish", "middle")]
        for decade in _DECADES[1::2]:
            y = _y(10.0**decade)
            parts.append(f'<path d="M{_MARGIN} {y}H{_WIDTH}" stroke="gray" opacity="0.3"/>')
            parts.append(_text(_MARGIN - 6, y + 4, f"1e{decade}", "end"))
        for at, (name, colour) in enumerate({"output": "#2b7bba", "gradient": "#e08a00"}.items()):
            step = (_WIDTH - _MARGIN) / max(len(self.rows), 1)
            points = [
                (round(_MARGIN + step * (place + 0.5), 1), _y(value), row)
                for place, row in enumerate(self.rows)
                if (value := getattr(row, name)) is not None and not math.isnan(value)
            ]
            line = " ".join(f"{x},{y}" for x, y, _ in points)
            parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}"/>')
            parts += [_text(_MARGIN + 8 + 70 * at, 12, name, "start", colour)] * bool(points)
            for x, y, row in points:
                radius, fill = (5, "#d62728") if row.path == self.first else (2.5, colour)
                title = html.escape(printable(f"{row.path or '(model)'}: {_number(getattr(row, name))}"))
                parts.append(f'<circle cx="{x}" cy="{y}" r="{radius}" fill="{fill}"><title>{title}</title></circle>')
        size = f'width="{_WIDTH}" height="{_HEIGHT}" font-size="11" class="tex2jax_ignore mathjax_ignore"'
        return f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size}>{"".join(parts)}</svg>'


def _number(value: float | None) -> str:
    return "" if value is None or math.isnan(value) else f"{value:.1e}" if value else "0"


def _y(value: float) -> float:
    low, high = _DECADES[0], _DECADES[-1]
    decade = min(math.log10(max(value, 10.0**low)), high)
    return round(20 + (high - decade) / (high - low) * (_HEIGHT - _MARGIN), 1)


def _text(x: float, y: float, words: str, anchor: str, colour: str = "currentColor") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'
