"""Reports as JSON files."""

from __future__ import annotations

import json
from pathlib import Path

from dispatchguard._util import write_atomically
from dispatchguard.report.events import Report


def save(report: Report, path: Path) -> None:
    if path.suffix.lower() == ".toml":
        report.save_rules(path)
    else:
        write_atomically(path, json.dumps(report.to_dict(), indent=2) + "\n")
