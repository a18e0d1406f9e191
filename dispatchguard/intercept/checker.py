"""What the engine asks of whatever compares the device with the CPU."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple, Protocol

from dispatchguard.policy.decide import Verdict
from dispatchguard.policy.ops.call import Call

Kernel = Callable[[Call], Any]
Remedy = Callable[[Call, Verdict], Any]

NOT_RUN: Any = object()  # in place of a result: the user's call is still to be made


class Need(Enum):
    """What a call still needs of the checks."""

    NOTHING = "and nor does any other shape of its class"
    SEEN = "this shape needs no check, but a new one of its class will"
    LATER = "a check, once the budget has time for it"
    SHAPE = "a check now, as a new shape of a known class"
    CLASS = "a check now, whatever the budget"


class Outcome(NamedTuple):
    """How a checked call goes on. Unless it has a result, nothing of the user's that matters has been written."""

    result: Any = NOT_RUN
    verdict: Verdict | None = None  # the device is wrong, and this is the remedy
    error: Exception | None = None  # the device raised it
    is_untouched: bool = True  # False: it raised in the user's own call, and may have written part of it


class Checker(Protocol):
    """Asks the device itself about the calls that `decide` lets through."""

    @property
    def is_thorough(self) -> bool:
        """Whether it must meet every call, so that no op may lose its hook."""

    def finding(self, call: Call) -> Verdict | None:
        """The remedy that an earlier check has prescribed for calls like this one."""

    def has_finding(self, qualified_name: str) -> bool: ...

    def need(self, call: Call, interceptor: type) -> Need: ...

    @property
    def is_out_of_time(self) -> Callable[[], bool]:
        """Tells whether new shapes of known classes go unchecked for now. The fast path calls it."""

    def on_refusal(self, call: Call, error: Exception) -> None:
        """The device raised an error in a check, for a call that the CPU has now answered."""

    def check(self, call: Call, interceptor: type, kernel: Kernel, remedy: Remedy) -> Outcome:
        """`kernel` runs a call of this op on the device, and `remedy` tries a verdict's action on one."""
