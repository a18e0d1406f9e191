"""Looks on while a program runs with every call compared, and keeps what went wrong first."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import wrapt

from dispatchguard import guards
from dispatchguard._torch import autograd
from dispatchguard._torch.dispatch import NoTorchFunction, untraced
from dispatchguard.diagnosis.places import Locator, Place
from dispatchguard.diagnosis.shrinking import Written, write_program
from dispatchguard.diagnosis.spread import Spread
from dispatchguard.intercept import threads
from dispatchguard.intercept.checker import Need
from dispatchguard.intercept.engine import Engine, Interceptor
from dispatchguard.intercept.state import NO_WORK, thread
from dispatchguard.policy.decide import involves_device
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import Role
from dispatchguard.report.report import Report
from dispatchguard.verification.cross_check import computes_nothing, own
from dispatchguard.verification.examination import Suspicion
from dispatchguard.verification.keys import Keys
from dispatchguard.verification.tally import Tally
from dispatchguard.verification.verifier import Verifier

_MOST_FAULTS = 5  # each in another op
_SETS_NO_VALUES = (Role.ALLOCATION, Role.RETYPING, Role.UNGUARDED)


@dataclass
class Fault:
    """The first wrong answer of one op."""

    order: int
    place: Place
    problem: str
    may_be_a_race: bool  # it did not repeat, and another thread may have changed an operand
    program: Written
    is_stored: Callable[[], bool]  # for later runs


class _Now(threading.local):
    count = 0  # of the program's call that this thread is in; 0 between calls


class Watch:
    """Stands between every guard's interceptor and its engine, from `start` to `stop`.

    The verifier finds a device that is wrong. This adds where, and follows the NaN that the CPU would have made too.
    """

    def __init__(self, folder: Path, on_call: Callable[[Watch], object] = lambda watch: None) -> None:
        """Programs that show a fault are written under `folder`."""
        self._order = itertools.count()
        self.locator, self.spread = Locator(), Spread(self._order)
        self.faults: dict[str, Fault] = {}
        self.tallies: list[Tally] = []
        self.reports: list[Report] = []
        self.calls = 0
        self._folder, self._on_call, self._now = folder, on_call, _Now()
        self._is_on = False

    def start(self) -> None:
        """Takes effect on the guards that are made from now on."""
        self._is_on = True
        guards.process.make_engine = partial(_WatchedEngine, self)
        self.locator.switch(True)
        wrapt.register_post_import_hook(self._steer_compiler, autograd.COMPILER)

    def stop(self) -> None:
        self._is_on = False
        guards.process.make_engine = Engine
        self.locator.switch(False)
        if (dynamo := sys.modules.get(autograd.COMPILER)) is not None:
            self._steer_compiler(dynamo)

    def _steer_compiler(self, dynamo: Any) -> None:
        """A fused kernel would hide the op that made a NaN."""
        dynamo.set_stance("force_eager" if self._is_on else "default")

    def join(self, verifier: Verifier) -> None:
        verifier.listeners.append(partial(self._note_fault, verifier))
        if verifier.tally not in self.tallies:
            self.tallies.append(verifier.tally)

    def run(self, call: Call, engine: Engine, handle: Callable[[], Any]) -> Any:
        now = self._now
        if not self._is_on or now.count or thread.own_work() is not NO_WORK or sys.is_finalizing():
            return handle()
        with NoTorchFunction():
            rules = engine.policy.rules_for(call.op)
            is_job = rules.role not in _SETS_NO_VALUES and not computes_nothing(call.op)
            is_job = is_job and involves_device(engine.policy, call)
        if not is_job:
            return handle()
        try:
            now.count = count = own(call, partial(self.locator.count, call)) or 1
            self.calls += 1
            before = own(call, partial(self.spread.before, call))
            try:
                result = handle()
            except Exception:
                own(call, partial(self.spread.failed, call))
                raise
            if result is not NotImplemented:
                place = partial(self.locator.place, call, count)
                own(call, partial(self.spread.after, call, before or call, result, place))
        finally:
            now.count = 0
        self._on_call(self)
        return result

    def _note_fault(self, verifier: Verifier, call: Call, suspicion: Suspicion) -> None:
        name, keys = call.op.packet.removesuffix("_"), Keys(call)
        if not self._is_on or name in self.faults or len(self.faults) >= _MOST_FAULTS:
            return
        signature, findings = keys.signature, verifier.findings
        can_store = keys.is_lasting and findings.folder is not None
        place = thread.run_as_own(partial(self.locator.place, call, self._now.count or 1))
        fault = self.faults[name] = Fault(
            next(self._order),
            place,
            suspicion.problem,
            suspicion.check.call is call and threads.has_others(),
            Written(obstacle="the run was stopped first"),
            lambda: can_store and signature in findings.faults,
        )
        written = own(call, partial(write_program, suspicion, self._folder, verifier.tally.checks))
        fault.program = written or Written(obstacle="its operands could not be copied")


class _WatchedEngine(Engine):
    def __init__(self, watch: Watch, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._watch = watch
        assert isinstance(self.checker, Verifier)
        watch.join(self.checker)
        watch.reports += [each for each in self.recorder.reports if each not in watch.reports]

    @untraced
    def handle(self, call: Call, interceptor: Interceptor) -> Any:
        return self._watch.run(call, self, partial(super().handle, call, interceptor))

    def _clearance(self, call: Call, need: Need) -> None:
        """No call takes the fast path: a plain copy needs no check, but carries a NaN."""
