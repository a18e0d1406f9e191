"""How much a report's "no interventions" rests on."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol


class Evidence(NamedTuple):
    """What the checks have compared with the CPU, for the calls that this process has made."""

    compared: int = 0  # kinds of call, in this run or an earlier one
    uncompared: int = 0  # kinds of call that could not be
    checks: int = 0  # calls that were checked in this run
    seconds: float = 0.0  # the time that those took

    def __str__(self) -> str:
        kinds = f"{self.compared} kind{'s' * (self.compared != 1)} of call compared with the CPU, in this run or before"
        return kinds + (f"; {self.uncompared} could not be: see `dispatchguard cache`." if self.uncompared else ".")


def total(parts: Iterable[Evidence]) -> Evidence:
    return Evidence(*map(sum, zip(*parts, strict=True)))


class Checks(Protocol):
    """What a report knows of a guard's checks."""

    @property
    def evidence(self) -> Evidence: ...

    def save_rules(self, path: str | os.PathLike[str], tallies: Sequence[Any]) -> None: ...
