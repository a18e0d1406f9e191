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
    """One way in which the guard stepped in at one line of the program, with its totals.

    Repeats are added up, so that a training loop gives a few events and not one for each step.

    Attributes:
        op (str): the operator, such as ``"aten.sin.default"``.
        rule (str): the id of the rule that applied, as ``ignore`` and ``allow`` take it.
        action (str): what was done, such as ``"cpu"``, ``"upcast"`` or ``"reject"``.
        reason (str): why.
        location (str): the line of your own code, such as ``"train.py:12"``.
        file (str): the whole path of that file.
        count (int): how often it happened.
        bytes_moved (int): bytes moved between the device and the CPU, in all.
        details (dict): in an audit, the node with its shapes and dtypes.
        seconds (float): the time that it took, in all.
        library (str): the line of an installed package that made the call for yours, or ``""``.

    Example::

        >>> with dispatchguard.guard() as guard:
        ...     sines = torch.ones(3, device="mps").double().sin()
        >>> event = guard.report.events[-1]
        >>> event.op, event.rule, event.action, event.count
        ('aten.sin.default', 'mps-float64', 'cpu', 1)
    """

    op: str
    rule: str
    action: str
    reason: str
    location: str
    file: str = ""
    count: int = 0
    bytes_moved: int = 0
    details: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    library: str = ""

    @classmethod
    def at(cls, where: Location, op: str, rule: str, action: str, reason: str, library: str = "") -> Event:
        """Returns an event with a count of zero at ``where``, a file's path and a line number."""
        return cls(op, rule, action, reason, location_text(where), where[0], library=library)

    def to_dict(self) -> dict[str, Any]:
        """Returns the attributes as plain data, without ``details`` and ``library`` where they are empty."""
        return {key: value for key, value in asdict(self).items() if value or key not in ("details", "library")}
