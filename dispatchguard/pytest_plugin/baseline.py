"""The file of findings that a project has accepted."""

from __future__ import annotations

import tomllib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec
import tomli_w

from dispatchguard._util import write_atomically
from dispatchguard.errors import GuardError
from dispatchguard.pytest_plugin.findings import Finding, Key

VERSION = 1
UPDATE = "--dispatchguard-update-baseline"

_HEADER = f"# What is known to fail on a Mac. Written by `pytest --dispatchguard=audit {UPDATE}`.\n"

Baseline = Counter[Key]  # how many lines each key stands for


class _Entry(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    file: str
    function: str
    code: str
    rule: str
    op: str = ""
    lines: Annotated[int, msgspec.Meta(ge=1)] = 1


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    version: Annotated[int, msgspec.Meta(ge=1)]
    finding: list[_Entry] = []


def baseline_of(findings: Iterable[Finding]) -> Baseline:
    return Counter(key for key, _ in {(finding.key, finding.location) for finding in findings})


def load(path: Path) -> Baseline:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if type(version := document.get("version")) is int and version > VERSION:
            raise GuardError(f"{path} is a baseline of version {version}: upgrade dispatchguard to read it")
        entries = msgspec.convert(document, _Document).finding
    except FileNotFoundError:
        raise GuardError(f"there is no baseline at {path}: write it with {UPDATE}") from None
    except OSError as error:
        raise GuardError(f"cannot read the baseline {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        problem = "it is not UTF-8" if isinstance(error, UnicodeError) else error
        raise GuardError(f"the baseline {path} is damaged: {problem}. Mend it, or delete it and use {UPDATE}") from None
    baseline: Baseline = Counter()
    for entry in entries:
        words = (word.strip() for word in (entry.function, entry.code, entry.rule.lower(), entry.op))
        key = Key(entry.file.strip().replace("\\", "/"), *words)
        baseline[key] = max(baseline[key], entry.lines)  # a merge can leave an entry twice
    return baseline


def save(baseline: Baseline, path: Path) -> None:
    entries = (msgspec.to_builtins(_Entry(*key, lines)) for key, lines in sorted(baseline.items()))
    tables = "".join(f"\n[[finding]]\n{tomli_w.dumps(entry)}" for entry in entries)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, f"{_HEADER}version = {VERSION}\n{tables}")
    except OSError as error:
        raise GuardError(f"cannot write the baseline {path}: {error.strerror}") from None
