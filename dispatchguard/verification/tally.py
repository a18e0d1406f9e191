"""What the checks of this process have compared, and the rules that follow from it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from dispatchguard.policy.target import Target
from dispatchguard.report.evidence import Evidence
from dispatchguard.verification.budget import Budget
from dispatchguard.verification.observations import Observations


class Tally:
    """Counts what this process has compared, for the report. Guards that share their findings share one."""

    def __init__(self, target: Target) -> None:
        self.observations = Observations()
        self.budget = Budget()
        self.checks = 0
        self.seconds = 0.0
        self.compared: set[str] = set()  # the classes of shapes that this process has met
        self.uncompared: dict[str, tuple[str, str]] = {}  # the op and the reason, by class
        self.uncompared_calls = 0  # of those that were checked
        self._target = target

    def meet(self, op: str, signature: str, obstacle: str = "") -> None:
        if not obstacle:
            self.compared.add(signature)
            self.uncompared.pop(signature, None)
        elif signature not in self.compared:
            self.uncompared[signature] = op, obstacle

    @property
    def evidence(self) -> Evidence:
        return Evidence(len(self.compared), len(self.uncompared), self.checks, self.seconds)

    def save_rules(self, path: str | os.PathLike[str], tallies: Sequence[Any]) -> None:
        """Writes one rule file for all of these tallies."""
        from dispatchguard.verification.rule_writer import RuleFile

        RuleFile(path).write([seen for each in tallies for seen in each.observations], self._target, "verify")
