"""Interventions, counted by op, rule and source line."""

from __future__ import annotations

import linecache
import os
import sys
from dataclasses import asdict, dataclass, field
from typing import Any

MAX_EVENTS = 10_000
ELSEWHERE = ("(other lines)", 0)
# The ids under which a check of the device, and no rule, reports a fault.
FAULTS_FOUND = ("verify", "aborted")

_LONGEST_CODE = 60

Location = tuple[str, int]


def location_text(where: Location) -> str:
    """Such as "train.py:12", or "In[3]:2 `y = x.double()`" for a notebook, whose cells have no file to open."""
    file, line = where
    if not line:
        return file
    if (cell := _cell_of(file)) is None:
        return f"{os.path.basename(file)}:{line}"
    code = linecache.getline(file, line).strip()
    return f"{cell}:{line} `{code if len(code) <= _LONGEST_CODE else code[: _LONGEST_CODE - 3] + '...'}`"


def _cell_of(file: str) -> str | None:
    try:
        return sys.modules["IPython"].get_ipython().compile.format_code_name(file)[1]
    except (KeyError, AttributeError, TypeError):  # no IPython, no shell, or no cell
        return None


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
        return cls(op, rule, action, reason, location_text(where), where[0], library=library)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key not in ("details", "library")}
