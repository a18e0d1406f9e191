"""Reports as JSON files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import msgspec

from dispatchguard._util import read_at_most, write_atomically
from dispatchguard.errors import GuardError
from dispatchguard.report.events import Event
from dispatchguard.report.report import FORMAT, Report

MAX_FILE_BYTES = 1 << 28


class Saved(msgspec.Struct):
    """What `to_dict` gives. The fields from `target` on are an audit's."""

    version: int
    events: list[Event]
    notes: list[str] = []
    elapsed: float | None = None
    evidence: dict[str, int | float] = {}
    overhead: dict[str, int | float] = {}
    target: str | None = None
    nodes: int = 0
    unsupported_nodes: int = 0
    partitions: int = 0


class _AuditDetails(msgspec.Struct):
    lowered_op: str
    shapes: list[list[int | str]]
    dtypes: list[str]

    def __post_init__(self) -> None:
        if len(self.shapes) != len(self.dtypes):
            raise ValueError("an event has not as many shapes as dtypes")


def save(report: Report, path: Path) -> None:
    if path.suffix.lower() == ".toml":
        report.save_rules(path)
    else:
        write_atomically(path, json.dumps(report.to_dict(), indent=2) + "\n")


def load(path: Path) -> Saved:
    try:
        if (content := read_at_most(path, MAX_FILE_BYTES)) is None:
            raise ValueError(f"it holds more than {MAX_FILE_BYTES >> 20} MiB")
        document = json.loads(content)  # from bytes, it takes a BOM and UTF-16 too
        if isinstance(document, dict) and type(version := document.get("version")) is int and version > FORMAT:
            raise GuardError(f"{path} is a report of version {version}: upgrade dispatchguard to read it")
        return _checked(document)
    except OSError as error:
        raise GuardError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise GuardError(f"{path} is not a JSON report of dispatchguard: {error}") from None


def _checked(document: Any) -> Saved:
    saved = msgspec.convert(document, Saved)
    amounts = [saved.elapsed or 0, saved.nodes, saved.unsupported_nodes, saved.partitions, *saved.evidence.values()]
    amounts += saved.overhead.values()
    for event in saved.events:
        amounts += [event.count, event.bytes_moved, event.seconds]
        if saved.target is not None:
            msgspec.convert(event.details, _AuditDetails)
    if not all(0 <= amount < 2**64 for amount in amounts):
        raise ValueError("a count or a time is out of range")
    return saved
