"""Reports as JSON files."""

from __future__ import annotations

import json
import os
from pathlib import Path

from dispatchguard.report.events import Report


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, and a full disk loses nothing that was there."""
    path = path.resolve()
    if path.exists() and not path.is_file():  # such as /dev/stderr, which must not be replaced
        path.write_text(text, encoding="utf-8")
        return
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save(report: Report, path: Path) -> None:
    if path.suffix.lower() == ".toml":
        report.save_rules(path)
    else:
        write_atomically(path, json.dumps(report.to_dict(), indent=2) + "\n")
