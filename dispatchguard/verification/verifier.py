"""Decides which calls are compared with the CPU."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from time import perf_counter

from dispatchguard._torch.dispatch import NoTorchFunction
from dispatchguard._util import first_line
from dispatchguard.intercept.checker import Kernel, Need, Outcome, Remedy
from dispatchguard.policy.decide import Verdict
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.policy import ABORTED, MISMATCH, Policy
from dispatchguard.remedies.cpu.fallback import cpu_kernel
from dispatchguard.settings import Verify
from dispatchguard.verification import sampling
from dispatchguard.verification.case import Case
from dispatchguard.verification.cross_check import Scrutiny, is_dense_layout, is_mere_copy, launches_kernel, obstacle_to
from dispatchguard.verification.examination import Suspicion
from dispatchguard.verification.findings import Finding, Findings
from dispatchguard.verification.keys import Keys
from dispatchguard.verification.memory import Memory, described
from dispatchguard.verification.mending import verdict_for

log = logging.getLogger("dispatchguard")

MAX_WHOLE_ELEMENTS = 1 << 24  # under verify="all"
_NOT_PURE = "it is a library's op that no pack lists as pure"


class Verifier:
    """Decides which calls are compared with the CPU: each new class of shapes, and each new shape as time allows.

    Rules lag behind new chips and releases, so the machine itself has to be asked.
    """

    def __init__(self, policy: Policy, findings: Findings, verify: Verify = None) -> None:
        """With `verify` it looks closely, and takes no call for healthy because an earlier run did."""
        self.memory = Memory(findings, policy.target, trusts_earlier_runs=not verify)
        self.findings, self.tally = findings, self.memory.tally
        self.listeners: list[Callable[[Call, Suspicion], object]] = []  # each is told of every wrong answer
        self.is_out_of_time = self.tally.budget.is_spent
        self._policy, self._verify, self._checks_all = policy, verify, verify == "all"
        self._recorded: tuple[int, bool] | None = None  # a process, and whether it skips checks

    @property
    def is_thorough(self) -> bool:
        return self._checks_all or self.findings.follows_unseen_end

    def has_finding(self, qualified_name: str) -> bool:
        return qualified_name in self.findings.faulty_ops

    def _fault(self, call: Call, keys: Keys) -> Finding | None:
        if not self.has_finding(keys.op) or not self._policy.is_pure(call.op) or not is_dense_layout(call):
            return None
        if (fault := self.findings.fault(keys)) is None:
            return None
        if fault.kind == "aborts":
            return None if ABORTED.id in self._policy.ignore else fault
        is_found_afresh = self._checks_all and fault.key not in self.memory.problems
        return None if is_found_afresh or MISMATCH.id in self._policy.ignore else fault

    def finding(self, call: Call) -> Verdict | None:
        if not self.has_finding(call.op.qualified_name) or (fault := self._fault(call, keys := Keys(call))) is None:
            return None
        problem = self.memory.problems.get(fault.key, "")
        self.tally.meet(keys.op, keys.signature)
        self.memory.observe(fault, problem)
        return verdict_for(fault, problem)

    def need(self, call: Call, interceptor: type) -> Need:
        if not launches_kernel(rules := self._policy.rules_for(call.op)):
            return Need.NOTHING
        started, is_pure = perf_counter(), self._policy.is_pure(call.op)
        keys, memory = Keys(call, is_pure), self.memory
        self._record_running()
        if fault := self._fault(call, keys):
            can_show = fault.shows_on == "large values" or (fault.shows_on and fault.shape == keys.shape)
            return Need.CLASS if can_show and fault.key not in memory.problems else Need.NOTHING
        obstacle = obstacle_to(rules, call) if is_pure else _NOT_PURE
        # The CPU could not take over from these, so even an abort would teach nothing.
        if not is_pure or not is_dense_layout(call) or cpu_kernel(call.op) is None:
            if not memory.is_settled(keys.signature):
                memory.conclude(keys, "unchecked", obstacle or "")
            return Need.NOTHING
        if not memory.is_settled(keys.signature, interceptor):
            return Need.CLASS
        if self._checks_all:
            return Need.NOTHING if obstacle else Need.SHAPE
        if self.is_thorough:
            return Need.SEEN if memory.is_settled(keys.shape, interceptor) else Need.SHAPE
        if obstacle:
            return Need.NOTHING
        is_seen = memory.is_settled(keys.shape, interceptor)
        self.tally.budget.charge(perf_counter() - started)  # ever new shapes that earlier runs know cost time too
        return Need.SEEN if is_seen else Need.LATER if self.is_out_of_time() else Need.SHAPE

    def _record_running(self) -> None:
        now = os.getpid(), self.is_out_of_time()
        if self._recorded not in (now, (now[0], True)):
            self._recorded = now
            self.findings.record_running(skips_checks=now[1])

    def check(self, call: Call, interceptor: type, kernel: Kernel, remedy: Remedy) -> Outcome:
        # While a CUDA graph is being captured nothing runs, and reading a tensor would spoil the capture.
        if getattr(self.memory.device, "is_current_stream_capturing", bool)():
            return Outcome()
        log.debug("dispatchguard: checking %s", call.op.name)
        self.memory.device.synchronize()  # an earlier op's error, or its abort, is not this one's
        started, keys = perf_counter(), Keys(call)
        with NoTorchFunction():
            is_extra = not self.is_thorough and self.memory.is_settled(keys.signature, interceptor)
            scrutiny = self._scrutiny()
            case = Case(call, keys, self.memory, scrutiny, self._checks_all, interceptor, kernel, remedy, self._tell)
            try:
                return self._conduct(case)
            finally:
                self.tally.seconds += (seconds := perf_counter() - started - case.examination.users_seconds)
                if is_extra:
                    self.tally.budget.charge(seconds)
                    self._record_running()

    def _conduct(self, case: Case) -> Outcome:
        call, rules = case.call, self._policy.rules_for(case.call.op)
        if obstacle := obstacle_to(rules, call):
            return case.run_unchecked(("unchecked", "" if is_mere_copy(rules, call) else obstacle))
        if MISMATCH.id in self._policy.ignore:
            return case.run_unchecked(None)
        self.tally.checks += 1
        return ((fault := self._fault(call, case.keys)) and case.retry(fault)) or case.run()

    def _scrutiny(self) -> Scrutiny:
        if self._checks_all:
            return Scrutiny(most_whole=MAX_WHOLE_ELEMENTS)
        return Scrutiny() if self._verify else Scrutiny(is_strict=False, most_whole=sampling.WHOLE_ELEMENTS)

    def _tell(self, call: Call, suspicion: Suspicion) -> None:
        for listener in self.listeners:
            listener(call, suspicion)

    def on_refusal(self, call: Call, error: Exception) -> None:
        with NoTorchFunction():
            self.memory.observe(described(Keys(call), Finding("", "", "wrong")), first_line(error), "refuses")
