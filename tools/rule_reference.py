"""Writes the rule reference: `python tools/rule_reference.py > docs/rule-reference.md`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from dispatchguard.policy.rules.conditions import TEST_KEYS, keys_given
from dispatchguard.policy.rules.loading import load, shipped_names
from dispatchguard.policy.rules.predicates import PREDICATES
from dispatchguard.policy.rules.schema import DtypeGap, Entry, Kernels, Limit, Refusal, Rule, Test, Trust

_HEADER = """# Rule reference

Generated from `rules/*.toml` by `python tools/rule_reference.py > docs/rule-reference.md`.
Each id links to its evidence and can be given to `ignore`. [Writing rules](rules.md) explains the actions.
"""


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name.removeprefix('aten.')}`" for name in names)


def _clauses(subject: str, expected: Any) -> Iterator[str]:
    if not isinstance(expected, Test):
        yield f"{subject} = {expected}"
        return
    for key, wanted in keys_given(expected).items():
        wording = TEST_KEYS[key].wording
        if isinstance(wanted, dict):
            for dim, size in wanted.items():
                yield from _clauses(wording.format(subject, dim), size)
        elif "{1}" in wording:
            yield wording.format(subject, wanted)
        else:
            yield from _clauses(wording.format(subject), wanted)


def _conditions(rule: Rule) -> str:
    tests = {**rule.when, "operand": rule.operand, "result": rule.result}
    parts = [" or ".join(rule.dtypes)] if rule.dtypes else []
    parts += [
        f"`{clause}`" for subject, test in tests.items() if test is not None for clause in _clauses(subject, test)
    ]
    if rule.predicate:
        meaning = (inspect.getdoc(PREDICATES[rule.predicate]) or rule.predicate).format(**rule.parameters)
        parts.append(meaning[0].lower() + meaning[1:].partition("\n")[0].rstrip("."))
    return "; ".join(parts) or "always"


def _where(entry: Entry) -> str:
    parts = [f"{name} `{allowed}`" for name, allowed in (("torch", entry.torch), ("macOS", entry.macos)) if allowed]
    parts += [" or ".join(entry.chips)] if entry.chips else []
    parts += [f"{entry.scope} code"] if isinstance(entry, Rule) and entry.scope != "always" else []
    return ", ".join(parts) or "everywhere"


def _own_columns(entry: Entry) -> dict[str, str]:
    match entry:
        case Rule():
            return {"ops": _code(entry.ops), "when": _conditions(entry), "action": entry.action}
        case Limit():
            bounds = {"dimension": entry.max_dimension, "elements": entry.max_elements, "rank": entry.max_rank}
            return {"at most": ", ".join(f"{name} {most}" for name, most in bounds.items() if most is not None)}
        case DtypeGap():
            return {"dtypes": ", ".join(entry.dtypes), "action": entry.action}
        case Kernels():
            rank = "any" if entry.max_rank is None else f"at most {entry.max_rank}"
            return {"ops": _code(entry.ops), "dtypes": ", ".join(entry.dtypes) or "any", "rank": rank}
        case Refusal():
            return {"messages": _code(text.strip() for text in entry.messages)}
    assert isinstance(entry, Trust)
    return {"ops": _code(entry.ops)}


def _table(entries: Iterable[Entry]) -> str:
    rows = [
        {
            "id": f"[{entry.id}]({entry.source})" if entry.source else entry.id,
            **_own_columns(entry),
            "holds for": _where(entry),
            "reason": entry.reason,
        }
        for entry in entries
    ]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def reference() -> str:
    blocks = [_HEADER]
    for name in shipped_names():
        pack = load(name).pack
        blocks += [f"## `{name}`\n", *([f"{pack.description}\n"] if pack.description else [])]
        sections: dict[str, list[Any]] = {
            "Limits": pack.limit,
            "Dtypes that the device cannot compute in": pack.dtype_gap,
            "Rules": pack.rule,
            "Refusals that are retried on the CPU": pack.refusal,
            "Trusted ops": pack.trust,
            "Kernels": pack.kernels,
        }
        for title, entries in sections.items():
            if entries:
                blocks += [f"### {title}\n", _table(entries)]
    return "\n".join(blocks)


if __name__ == "__main__":
    print(reference(), end="")
