"""What one verifier has concluded in this run, on top of the machine's findings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Literal
from weakref import WeakKeyDictionary

import torch
from msgspec.structs import replace

from dispatchguard._util import clear_if_full
from dispatchguard.intercept.op_cache import invalidate_all
from dispatchguard.policy.target import Target
from dispatchguard.verification.findings import Finding, Findings
from dispatchguard.verification.keys import Keys
from dispatchguard.verification.observations import HEALTHY, Observation
from dispatchguard.verification.tally import Tally

MOST_TRIES = 3  # in each run, of a call that proves nothing
_MAX_KEYS = 1 << 15

_tallies: WeakKeyDictionary[Findings, Tally] = WeakKeyDictionary()


def described(keys: Keys, finding: Finding) -> Finding:
    """The finding, with the call's features and example, from which a rule can be inferred."""
    return replace(finding, features=keys.features, example=keys.example)


class Memory:
    """Says which calls need no more checks. A try counts for this run only; a proof is stored in the findings."""

    def __init__(self, findings: Findings, target: Target, trusts_earlier_runs: bool) -> None:
        self.findings = findings
        self.device = torch.get_device_module(target.name)
        self.tally = _tallies.setdefault(findings, Tally(target))
        self.problems: dict[str, str] = {}  # of the faults that this run has tried, by key; these quote values
        self.strikes: Counter[str] = Counter()  # wrong answers that did not repeat, by class
        self._trusts_earlier_runs = trusts_earlier_runs
        self._tries: Counter[Hashable] = Counter()

    def is_settled(self, key: str, interceptor: type | None = None) -> bool:
        if self._tries[key] >= MOST_TRIES or self._tries[key, interceptor] >= MOST_TRIES:
            return True
        if not self._trusts_earlier_runs or (found := self.findings.settled(key)) is None:
            return False
        if found.key == key and (found.kind == "healthy" or found.reason):
            self.tally.meet(found.op, key, found.reason)
            self.observe(found)
        return True

    def count_tries(self, *keys: Hashable, count: int = MOST_TRIES) -> None:
        clear_if_full(self._tries, _MAX_KEYS)
        for key in keys:
            self._tries[key] += count

    def conclude(self, keys: Keys, kind: Literal["healthy", "unchecked", "inconclusive"], reason: str = "") -> None:
        """Stores the outcome for a call that ran without a fault. "unchecked" with no reason is a mere copy."""
        self.count_tries(keys.shape, keys.signature, count=1 if kind == "inconclusive" else MOST_TRIES)
        if kind == "healthy" or reason:
            self.tally.meet(keys.op, keys.signature, reason)
        finding, known = Finding(keys.op, keys.signature, kind, keys.shape, reason), self.findings.passes
        if keys.shape in known and known[keys.shape].kind in (kind, "healthy"):
            return
        if kind == "healthy" and not self.findings.settled(keys.signature):  # one example of a class is enough
            self.observe(finding := described(keys, finding))
        self.findings.add(finding, keys.is_lasting)

    def mark_tried(self, keys: Keys, key: str) -> None:
        """Stores that a trial has been made which each family needs only once."""
        self.count_tries(key)
        if not self.findings.settled(key):
            self.findings.add(Finding(keys.op, key, "tried"), keys.is_lasting)

    def condemn(self, keys: Keys, fault: Finding, problem: str) -> None:
        self.problems[fault.key] = problem
        self.findings.add(fault, keys.is_lasting)
        self.tally.meet(keys.op, keys.signature)
        self.observe(fault, problem)
        invalidate_all()

    def observe(self, finding: Finding, detail: str = "", kind: str = "") -> None:
        if finding.features is not None and finding.example is not None:
            kind = kind or (HEALTHY if finding.kind == "healthy" else finding.kind)
            self.tally.observations.add(Observation(finding.features, kind, detail, finding.example))
