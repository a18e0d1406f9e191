"""Interventions, counted by op, rule and source line."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, field
from typing import Any

MAX_EVENTS = 10_000
ELSEWHERE = ("(other lines)", 0)
# The ids under which a check of the device, and no rule, reports a fault.
FAULTS_FOUND = ("verify", "aborted")

Location = tuple[str, int]


@dataclass
class Event:
    op: str
    rule: str
    action: str
    reason: str
    location: str  # "file.py:12"
    file: str = ""  # the whole path
    count: int = 0
    bytes_moved: int = 0
    details: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    library: str = ""  # "gpytorch/kernels/kernel.py:42", where a library made the call for the user's line

    @classmethod
    def at(cls, where: Location, op: str, rule: str, action: str, reason: str, library: str = "") -> Event:
        file, line = where
        return cls(
            op, rule, action, reason, f"{os.path.basename(file)}:{line}" if line else file, file, library=library
        )

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key not in ("details", "library")}
