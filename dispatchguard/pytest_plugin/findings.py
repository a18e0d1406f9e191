"""What an audit has to say of one source line. Plain data, which pytest-xdist can carry."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """Only a FINDING fails the audit. Each value heads its part of the summary."""

    FINDING = "Findings"
    RISK = "Wrong on a Mac only for some values or layouts, or now and then"
    CAUGHT = "Raises on a Mac, and the code expects that"
    DEFAULT_DEVICE = "Comes of the default device, and may be fine without it"
    NOT_SIMULATED = "Beyond the simulator, so not judged"


class Key(NamedTuple):
    """What identifies a finding in a baseline. It has no line number, so that code can move."""

    file: str
    function: str
    code: str
    rule: str
    op: str


class Finding(NamedTuple):
    kind: str
    file: str  # from the top of its package, and so the same in a checkout and once installed
    function: str
    code: str
    rule: str
    op: str  # empty where any op would do, as for float64
    location: str  # "src/lib/layers.py:12"
    library: str  # the line of another package that made the call for this one, or empty
    effect: str  # "aten.linalg_eig raises NotImplementedError on torch 2.10 to 2.16."
    reason: str = ""
    source: str = ""
    instead: str = ""

    @property
    def key(self) -> Key:
        return Key(self.file, self.function, self.code, self.rule, self.op)
