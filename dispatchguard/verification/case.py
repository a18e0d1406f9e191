"""The check of one call, from its first trial to what is concluded and how the call goes on."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from msgspec.structs import replace

from dispatchguard.intercept import threads
from dispatchguard.intercept.checker import NOT_RUN, Kernel, Outcome, Remedy
from dispatchguard.intercept.state import FALLBACK, REMEDY, thread
from dispatchguard.policy.ops.call import Call
from dispatchguard.remedies.cpu.rng import uses_randomness
from dispatchguard.report.location import users_line
from dispatchguard.verification import large_values
from dispatchguard.verification.cross_check import FAILED, CrossCheck, Scrutiny, Trial
from dispatchguard.verification.examination import Examination, Repeat, Suspicion, Values
from dispatchguard.verification.findings import Finding, Findings
from dispatchguard.verification.keys import Keys
from dispatchguard.verification.memory import Memory, described
from dispatchguard.verification.mending import verdict_for, with_remedy
from dispatchguard.verification.private_copies import hand_over

PROVES_LITTLE = "its values have proved nothing so far"
NO_VALUES_TELL = "no values make its result tell a wrong kernel from a right one"
FILLS_WITH_ZEROS = "it fills too large a tensor with zeros to tell whether it wrote them"
_REPEATS, _REPEATS_FOR_ALL = 4, 2000  # in which a wrong answer must show again
_PASSES_TO_LIFT = 4
_FILLS = ("aten.zero_", "aten.fill_")

Conclusion = tuple[Literal["healthy", "unchecked", "inconclusive"], str]


def _recording(findings: Findings, keys: Keys, seen: Finding, values: Values) -> AbstractContextManager[None]:
    if findings.folder is None:
        return nullcontext()
    if values == "large values":
        return findings.recording(replace(seen, kind="aborts", key=keys.family))
    return findings.recording(replace(described(keys, seen), kind="aborts", family=keys.family, extent=keys.extent))


@dataclass
class Case:
    """Checks one call, and stores what that proved.

    A call is healthy only if a wrong kernel would have shown, and faulty only if it is wrong twice, since later runs
    rely on either finding.
    """

    call: Call
    keys: Keys
    memory: Memory
    scrutiny: Scrutiny
    checks_all: bool
    interceptor: type
    kernel: Kernel
    remedy: Remedy
    tell: Callable[[Call, Suspicion], object]  # of each wrong answer

    def __post_init__(self) -> None:
        file, line = users_line()[0]
        self._seen = Finding(self.keys.op, self.keys.signature, "wrong", self.keys.shape, location=f"{file}:{line}")
        # No bound method: a cycle would keep the user's tensors alive until the next collection.
        recording = partial(_recording, self.memory.findings, self.keys, self._seen)
        self.examination = Examination(self.call, self.scrutiny, self.kernel, recording, self.memory.device.synchronize)
        self._watch = thread.watch()

    def run_unchecked(self, conclusion: Conclusion | None, result: Any = NOT_RUN) -> Outcome:
        """Runs the user's call, unless `result` is given, and stores the conclusion. With none, later runs check it."""
        try:
            result = self.examination.run_for_user(self.call) if result is NOT_RUN else result
        except Exception as error:
            return Outcome(error=error, is_untouched=False)
        keys, memory = self.keys, self.memory
        memory.findings.mark_survived(keys)
        if conclusion is None:
            memory.count_tries(keys.shape, keys.signature)
        elif self._watch.saw(REMEDY, FALLBACK):  # a hook mended an op inside it, which the mode would not see
            memory.count_tries((keys.shape, self.interceptor), (keys.signature, self.interceptor))
            memory.tally.meet(keys.op, keys.signature)
        else:
            memory.conclude(keys, *conclusion)
        return Outcome(result)

    def run(self) -> Outcome:
        is_proved = False
        if not self.memory.is_settled(self.keys.layouts) and self.examination.is_small:
            told = self.examination.rehearse()
            if not isinstance(told, Suspicion):
                self.memory.mark_tried(self.keys, self.keys.layouts)
                is_proved = told is True
            elif (confirmed := self.examination.repeated(told, _REPEATS))[0] is not None:
                return self._suspect(told, confirmed)
        return self._check(is_proved)

    def _check(self, is_proved: bool) -> Outcome:
        check = self.examination.first_check(self.checks_all)
        try:
            trial = self.examination.first_trial(check, self.checks_all)
        except Exception as error:
            if check.is_beside and "out of memory" in str(error):
                return self.run_unchecked(("inconclusive", FAILED))
            return Outcome(error=error, is_untouched=check.is_beside)
        if trial.problem:
            return self._suspect(Suspicion(check, trial.problem, "", trial.is_sliced))
        result, obstacle = self._result_of(check, trial), trial.obstacle
        if self.checks_all:  # it clears nothing, so what the values prove does not matter
            self.memory.tally.meet(self.keys.op, self.keys.signature, obstacle or "")
            self.memory.tally.uncompared_calls += bool(obstacle)
            return self.run_unchecked(None, result)
        if obstacle:
            return self.run_unchecked(("inconclusive" if obstacle is FAILED else "unchecked", obstacle), result)
        if self.call.op.packet in _FILLS and not check.is_beside and not trial.is_conclusive:
            return self.run_unchecked(("unchecked", FILLS_WITH_ZEROS), result)
        stand_ins = None if is_proved else self.examination.stand_ins_for(trial)
        is_proved = is_proved or trial.is_conclusive
        conclusion: Conclusion = ("healthy", "") if is_proved else ("inconclusive", PROVES_LITTLE)
        if stand_ins and stand_ins.is_possible and trial.is_sliced and not uses_randomness(self.call):
            result = NOT_RUN  # making it again is cheaper than holding two large results
        del check, trial
        if stand_ins is not None:
            if isinstance(told := self.examination.on_own_values(stand_ins), Suspicion):
                return self._suspect(told)
            if told is not None:
                untold: Conclusion = ("unchecked", NO_VALUES_TELL) if stand_ins.replaces_all else conclusion
                conclusion = ("healthy", "") if told else conclusion if conclusion[0] == "healthy" else untold
            elif stand_ins.is_too_large:
                conclusion = "inconclusive", PROVES_LITTLE
        if not self.memory.is_settled(self.keys.family) and large_values.is_worth_trying(self.call):
            if isinstance(was_tried := self.examination.on_large_values(), Suspicion):
                return self._suspect(was_tried)
            if was_tried:
                self.memory.mark_tried(self.keys, self.keys.family)
        return self.run_unchecked(conclusion, result)

    def _result_of(self, check: CrossCheck, trial: Trial) -> Any:
        """The result to hand to the user, or NOT_RUN if the trial has not made one that can be used."""
        if trial.result is NOT_RUN or not check.is_beside:
            return trial.result
        return thread.run_as_own(partial(hand_over, self.call, trial.ran, trial.result)) if self.checks_all else NOT_RUN

    def _suspect(self, suspicion: Suspicion, repeat: Repeat | None = None) -> Outcome:
        examination, keys, memory = self.examination, self.keys, self.memory
        confirmed, agreed, runs = repeat or examination.repeated(
            suspicion, _REPEATS_FOR_ALL if self.checks_all else _REPEATS
        )
        if confirmed is None and suspicion.values:
            return self.run_unchecked(("inconclusive", FAILED))  # the user's own result was right
        self.tell(self.call, confirmed or suspicion)
        if confirmed is None and agreed is not None and threads.has_others():
            # Another thread may have changed an operand between the device's reading and the CPU's.
            is_kept = self.checks_all and not uses_randomness(self.call)
            result = thread.run_as_own(partial(hand_over, self.call, agreed.ran, agreed.result)) if is_kept else NOT_RUN
            return self.run_unchecked(("inconclusive", PROVES_LITTLE), result)
        fault = described(keys, self._seen)
        memory.strikes[keys.signature] += 1
        if (confirmed is None and memory.strikes[keys.signature] < 2) or not examination.is_device_sound():
            return Outcome(verdict=verdict_for(fault, suspicion.problem))  # this call is mended, and nothing is kept
        if suspicion.values == "large values":
            fault = replace(fault, key=keys.family, shows_on="large values")
        # Stored at once, in case the process ends while a remedy is tried.
        memory.condemn(keys, fault, suspicion.problem)
        if confirmed is not None and runs == 1:  # a fault that comes by chance would let any remedy pass
            # If this very shape has been right, the fault depends on earlier calls, and a later run must not lift it.
            can_retry = not fault.shows_on and not (self.checks_all and memory.is_settled(keys.shape))
            if can_retry and all(isinstance(examination.on_own_values(), Suspicion) for _ in range(2)):
                fault = replace(fault, shows_on="own values", is_subtle=self.scrutiny.is_strict)
            memory.condemn(keys, fault := with_remedy(fault, confirmed, examination, self.remedy), suspicion.problem)
        return Outcome(verdict=verdict_for(fault, suspicion.problem))

    def retry(self, fault: Finding) -> Outcome | None:
        """Tries a fault of an earlier run on the guard's own values. None: it has gone, and is lifted."""
        examination = self.examination
        examination.scrutiny = Scrutiny() if fault.is_subtle else examination.scrutiny
        self.memory.problems[fault.key] = ""
        for _ in range(_PASSES_TO_LIFT):
            told = examination.on_large_values() if fault.shows_on == "large values" else examination.on_own_values()
            if told is not True:
                problem = self.memory.problems[fault.key] = told.problem if isinstance(told, Suspicion) else ""
                return Outcome(verdict=verdict_for(fault, problem))
        self.memory.findings.add(Finding(fault.op, fault.key, "lifted"))
        examination.scrutiny = self.scrutiny
        return None
