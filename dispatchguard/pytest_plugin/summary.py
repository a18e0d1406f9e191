"""The text with which a run ends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from dispatchguard._util import printable
from dispatchguard.pytest_plugin.findings import Finding, Key, Kind

# The test or fixture, location, op, action, rule, count and seconds. Plain data, which pytest-xdist can carry.
Row = tuple[str, str, str, str, str, int, float]

_MOST_REMARKS = 10
_LONGEST_CODE = 160


def audit_lines(tests_of: Mapping[Finding, set[str]], known: Mapping[Key, int] | None, whole: bool) -> Iterator[str]:
    """New findings come last, and in full. The rest get a line each, unless `whole`."""
    tests_at: dict[tuple[str, Key, str], set[str]] = defaultdict(set)
    shown: dict[tuple[str, Key, str], Finding] = {}
    for finding in sorted(tests_of, key=_order):
        shown.setdefault(place := (finding.kind, finding.key, finding.location), finding)
        tests_at[place] |= tests_of[finding]
    parts: dict[str, list[tuple[Finding, set[str]]]] = defaultdict(list)
    room, new = dict(known or {}), Kind.FINDING.value if known is None else "New findings"
    for place, finding in shown.items():
        heading = finding.kind
        if finding.kind == Kind.FINDING:
            room[finding.key] = room.get(finding.key, 0) - 1
            heading = new if room[finding.key] < 0 else "In the baseline"
        parts[heading].append((finding, tests_at[place]))
    for heading in (*(kind.value for kind in reversed(Kind) if kind is not Kind.FINDING), "In the baseline", new):
        if not (part := parts.get(heading)):
            continue
        yield f"{heading} ({len(part)}):"
        if whole or heading == new:
            yield from (printable(line) for finding, tests in part for line in _in_full(finding, tests))
        else:
            yield from (printable(_in_short(finding)) for finding, _ in part[:_MOST_REMARKS])
            yield from [f"  ({len(part) - _MOST_REMARKS} more, which -v shows)"] * (len(part) > _MOST_REMARKS)
        yield ""


def _order(finding: Finding) -> tuple[object, ...]:
    file, _, number = finding.location.rpartition(":")
    return file, int(number), finding


def _in_short(finding: Finding) -> str:
    return f"  {finding.location}: {finding.reason} [{finding.rule}]"


def _in_full(finding: Finding, tests: set[str]) -> Iterator[str]:
    yield ""
    yield f"{finding.location} in {finding.function} [{finding.rule}]"
    yield f"    {finding.code if len(finding.code) <= _LONGEST_CODE else finding.code[:_LONGEST_CODE] + '...'}"
    if finding.library:
        yield f"  Through {finding.library}"
    yield f"  {finding.effect} {finding.reason}"
    if finding.instead:
        yield f"  Instead: {finding.instead}"
    if finding.source:
        yield f"  See {finding.source}"
    others = f" and {len(tests) - 1} more" * (len(tests) > 1)
    yield f"  Met in {min(tests)}{others}" if tests else "  Met during collection"


def guarded_table(rows: list[Row], whole: bool) -> str:
    from dispatchguard.report.layout import MOST_ROWS, seconds_text
    from dispatchguard.report.tables import table_text

    totals: dict[tuple[str, ...], tuple[float, int]] = {}
    for row in rows:
        seconds, count = totals.get(key := tuple(row[:5]), (0.0, 0))
        totals[key] = seconds + row[6], count + row[5]
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    if not whole and (rest := [amounts for _, amounts in ranked[MOST_ROWS:]]):
        label = f"({len(rest)} more, which -v shows)", "", "", "", ""
        ranked[MOST_ROWS:] = [(label, (sum(seconds for seconds, _ in rest), sum(count for _, count in rest)))]
    headers = ("test", "location", "op", "action", "rule", "seconds", "count")
    return table_text(headers, [(*key, seconds_text(seconds), count) for key, (seconds, count) in ranked])
