"""What one guard keeps about one overload."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from dispatchguard.policy.decide import Verdict
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.policy import OpRules
from dispatchguard.policy.screen import Screen


class OpCache:
    __slots__ = ("cleared", "clears", "clears_hooked", "detours", "plan", "refused")

    def __init__(self, plan: OpRules, clears: Screen) -> None:
        self.plan = plan
        self.clears = clears
        self.clears_hooked = clears  # what a hook asks instead, which is less where the op is trusted
        self.cleared = 0  # calls that ran untouched
        self.refused: dict[Hashable, Verdict] = {}
        self.detours: dict[Hashable, tuple[Verdict, bool]] = {}  # by signature: why it took the CPU, and if it is small


class Interceptor(Protocol):
    """Where a call was met, which settles how it goes on."""

    def native(self, call: Call) -> Any:
        """Runs the call as it would have run without this guard."""

    def opened(self, call: Call) -> Any:
        """Runs the op's composite kernel, with the ops inside it guarded."""

    def guarded(self, work: Callable[[], Any]) -> Any:
        """Runs a remedy, with the ops that it issues guarded in turn."""
