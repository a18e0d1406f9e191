"""All that the guard keeps for each thread."""

from __future__ import annotations

import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from dispatchguard._torch.dispatch import ABOVE_KERNELS, ExcludeKeys, NoTorchFunction
from dispatchguard.report.location import is_users_file

T = TypeVar("T")


class OwnWork(NamedTuple):
    """What holds for the ops that the guard itself issues."""

    rule_ids: frozenset[str] = frozenset()  # of the rules whose remedies are running, which must not match again
    is_unguarded: bool = False  # copies to and from the host are not judged, or a rule on `copy_` would never end
    frame: FrameType | None = None  # where it began
    is_trial: bool = False  # a check's own calls are judged, but neither checked nor reported


NO_WORK = OwnWork()


class Watch:
    """What the guard has done on this thread since the watch was made."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts, self._before = counts, counts.copy()

    def saw(self, *deeds: str) -> bool:
        """Any of these, or with none given, anything at all."""
        return any(self._counts[deed] != self._before[deed] for deed in deeds or self._counts)


# What a watch counts.
CHECK, REMEDY, FALLBACK = "check", "remedy", "fallback"


class ThreadState(threading.local):
    """The guard's state on one thread. Dispatch modes and dispatch keys are per thread too."""

    def __init__(self) -> None:
        self.blocks: list[Any] = []  # the `guard()` blocks that the thread is inside, outermost first
        self.torch_flags = False, True  # what the outermost block found, and puts back
        self.enclosing_keys: Any = None  # the autocast and version keys that are on inside the op being decomposed
        self.under_check: Any = None  # the op of the call that is being checked, which a hook meets after the mode
        self.deeds: Counter[str] = Counter()
        self._work = NO_WORK

    def watch(self) -> Watch:
        return Watch(self.deeds)

    def own_work(self) -> OwnWork:
        """NO_WORK for a call from the user's code, which a signal or the collector can start in the middle of ours."""
        work = self._work
        frame: FrameType | None = None if work is NO_WORK else sys._getframe(1)
        while frame is not None and not is_users_file(frame.f_code.co_filename):
            if frame is work.frame:
                return work
            frame = frame.f_back
        return NO_WORK

    def is_in_trial(self) -> bool:
        return self._work.is_trial and self.own_work().is_trial

    def run_as_own(
        self, work: Callable[[], T], rule_ids: frozenset[str] = frozenset(), guarded: bool = False, trial: bool = False
    ) -> T:
        """Runs it below autograd and autocast, and unseen by subclasses."""
        outer = self._work
        try:
            self._work = OwnWork(rule_ids, not guarded, sys._getframe(), trial or outer.is_trial)
            with NoTorchFunction(), ExcludeKeys(ABOVE_KERNELS):
                return work()
        finally:
            self._work = outer


thread = ThreadState()


def came_from_user(error: BaseException) -> bool:
    """Whether the user's code raised it while the guard's was running, as a signal handler can at any line."""
    return any(is_users_file(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__))


def raise_if_from_user(error: Exception) -> None:
    try:
        if came_from_user(error):
            raise error
    finally:
        del error  # its traceback may hold this frame, and that cycle would keep the user's tensors alive
