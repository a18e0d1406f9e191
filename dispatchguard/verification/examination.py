"""All that the device is asked about one call: its own values, the guard's, large ones, and whether a fault is real."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from time import perf_counter
from typing import Any, Literal, NamedTuple

import torch

from dispatchguard.intercept.checker import Kernel
from dispatchguard.intercept.state import raise_if_from_user, thread
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.shapes import span
from dispatchguard.remedies.cpu.fallback import transfer_for
from dispatchguard.remedies.cpu.rng import uses_randomness
from dispatchguard.verification import large_values, sampling
from dispatchguard.verification.cross_check import CrossCheck, Scrutiny, Trial, own
from dispatchguard.verification.own_values import OwnValues
from dispatchguard.verification.private_copies import copied

log = logging.getLogger("dispatchguard")

Values = Literal["", "own values", "large values"]

_LARGE = Scrutiny(is_strict=False, only_gross_numbers=True, copies_operands=True)
_REPEAT_SECONDS, _SECONDS_A_RUN = 2.0, 0.01


class Suspicion(NamedTuple):
    """A call that the device has got wrong."""

    check: CrossCheck
    problem: str
    values: Values = ""  # "": the user's
    is_sliced: bool = False


class Repeat(NamedTuple):
    """The outcome of running a suspect call again."""

    confirmed: Suspicion | None  # if the fault showed again
    agreed: Trial | None  # else a trial that agreed
    runs: int


class Examination:
    """Runs the trials of one call. None of them writes to the user's tensors, or draws from the user's streams."""

    def __init__(
        self,
        call: Call,
        scrutiny: Scrutiny,
        kernel: Kernel,
        recording: Callable[[Values], AbstractContextManager[Any]],
        wait: Callable[[], object],
    ) -> None:
        """If the process ends inside `recording`, the next one knows."""
        self.call, self.scrutiny, self._kernel, self._recording = call, scrutiny, kernel, recording
        self._skip = thread.own_work().rule_ids
        self._wait = wait
        self.users_seconds = 0.0  # the longest run, which compiled the kernel as the user's own call would have

    @property
    def is_small(self) -> bool:
        """Whether copying every operand, with the gaps in it, costs next to nothing."""
        reach = (t.storage_offset() + span(t.shape, t.stride()) for _, t in self.call.tensors)
        return sum(reach) <= sampling.WHOLE_ELEMENTS

    def run_for_user(self, call: Call) -> Any:
        return self._run(partial(self._kernel, call), "")

    def run_aside(self, call: Call, kernel: Kernel | None = None, values: Values = "") -> Any:
        work = partial(kernel or self._kernel, call)
        return self._run(partial(thread.run_as_own, work, self._skip, guarded=True, trial=True), values)

    def _run(self, work: Callable[[], Any], values: Values) -> Any:
        with self._recording(values):
            started = perf_counter()
            result = work()
            self._wait()
            if values != "large values":
                self.users_seconds = max(self.users_seconds, perf_counter() - started)
        return result

    def first_check(self, keeps_writes: bool) -> CrossCheck:
        """`keeps_writes`: what it writes to its copies is to become the user's result."""
        self.call = self.call if keeps_writes else _fewer_members(self.call)
        return CrossCheck(self.call, self.scrutiny)

    def first_trial(self, check: CrossCheck, keeps_writes: bool) -> Trial:
        """Runs the call on the user's values, as their own call unless it needs copies. Raises the device's errors."""
        is_users = keeps_writes or not check.is_beside
        trial = check.run(self.run_for_user if is_users else self.run_aside, draws_for_user=is_users)
        if not keeps_writes:
            check.draw_more(self.run_aside, trial)
        return trial

    def trial(self, check: CrossCheck, values: Values = "", kernel: Kernel | None = None) -> Trial | None:
        """None where the device or the CPU refuses the call."""
        try:
            trial = check.run(aside := partial(self.run_aside, kernel=kernel, values=values))
            check.draw_more(aside, trial)
            return trial
        except Exception as error:
            if isinstance(error, torch.AcceleratorError):
                raise
            if self.call.op.namespace == "aten":
                raise_if_from_user(error)
            log.debug("dispatchguard: a trial of %s failed: %s", self.call, error)
            return None

    def stand_ins_for(self, trial: Trial) -> OwnValues | None:
        """The guard's own values to try next. None if the user's proved enough, or no others can be made."""

        def plan() -> OwnValues | None:
            if uses_randomness(self.call) and "generator" not in self.call.op.arguments:
                return None
            weak, is_conclusive = trial.weak_operands(), trial.is_conclusive and not trial.is_echo
            if is_conclusive and not weak and not trial.has_blind_spot():
                return None
            return OwnValues(self.call, weak, not is_conclusive)

        return own(self.call, plan)

    def on_own_values(self, stand_ins: OwnValues | None = None) -> Suspicion | bool | None:
        """Tries the guard's values. Returns a Suspicion, else whether they were conclusive, or None if none ran."""
        told = None
        scrutiny = self.scrutiny._replace(copies_operands=self.is_small)
        if uses_randomness(self.call) and "generator" not in self.call.op.arguments:
            return None
        for call in self._each(lambda: (stand_ins or OwnValues(self.call)).calls()):
            check = CrossCheck(call, scrutiny)
            if (trial := self.trial(check, "own values")) is None or trial.obstacle:
                return told
            if trial.problem:
                return Suspicion(check, trial.problem, "own values", trial.is_sliced)
            told = told or trial.is_conclusive
            if trial.is_conclusive and not trial.is_echo:
                break
        return told

    def rehearse(self) -> Suspicion | bool | None:
        """Runs a small call before the user's tensors are at stake, since a kernel can spoil what it only reads."""
        if (told := self.on_own_values()) is not None or uses_randomness(self.call):
            return told
        trial = self.trial(check := CrossCheck(self.call, self.scrutiny._replace(copies_operands=True)))
        return Suspicion(check, trial.problem) if trial and trial.problem else None

    def on_large_values(self) -> Suspicion | bool:
        """Tries large values. Returns a Suspicion, else whether any could be tried."""
        was_tried = False
        for call in self._each(partial(large_values.calls_on_large_values, self.call)):
            was_tried, check = True, CrossCheck(call, _LARGE)
            # The CPU goes first: what it refuses, the device may assert on.
            trial = own(call, lambda: check.whole) and self.trial(check, "large values")  # noqa: B023 - called at once
            if trial and trial.problem:
                return Suspicion(check, f"on large values, {trial.problem}", "large values")
        return was_tried

    def _each(self, make: Callable[[], Iterator[Call]]) -> Iterator[Call]:
        calls = own(self.call, make)
        while calls is not None and (call := own(self.call, partial(next, calls, None))) is not None:
            yield call

    def repeated(self, suspicion: Suspicion, most_runs: int) -> Repeat:
        """Runs the call again, on operands that no other thread can change, until it is wrong."""
        check, agreed = suspicion.check, None
        if not suspicion.values:
            snapshot = own(self.call, lambda: copied(self.call, lambda *_: True)[0])
            check = check if snapshot is None else CrossCheck(snapshot, check.scrutiny)
        deadline = perf_counter() + max(_REPEAT_SECONDS, most_runs * _SECONDS_A_RUN)
        for run in range(1, most_runs + 1):
            if (trial := self.trial(check, suspicion.values)) is None or trial.obstacle:
                break
            if trial.problem:
                return Repeat(suspicion._replace(check=check), None, run)
            agreed = trial
            if perf_counter() > deadline:
                break
        return Repeat(None, agreed, most_runs)

    def is_device_sound(self) -> bool:
        """Whether any of three plain ops is right. After a failed command buffer none is, before torch 2.15."""

        def try_plain_ops() -> bool:
            host = torch.arange(1.0, 9, dtype=torch.float32, device="cpu")
            numbers = host.to(transfer_for(self.call).device)
            ops = (lambda x: x + x, lambda x: x * x, torch.sum)
            return any(torch.equal(op(numbers).cpu(), op(host)) for op in ops)

        return bool(own(self.call, try_plain_ops))


def _fewer_members(call: Call) -> Call:
    """A list op on as many of its members as can be compared, the smallest first."""
    if not call.op.writes_lists or sampling.elements(call, []) <= sampling.WHOLE_ELEMENTS:
        return call
    lists = [name for name, each in call.op.arguments.items() if "List" in each.type and call[name]]
    if len({len(call[name]) for name in lists}) != 1 or isinstance(call.get("scalars"), torch.Tensor):
        return call
    sizes = [tensor.numel() * len(lists) for tensor in call[lists[0]]]
    chosen: list[int] = []
    total = 0
    for at in sorted(range(len(sizes)), key=sizes.__getitem__):
        if chosen and (total := total + sizes[at]) > sampling.WHOLE_ELEMENTS:
            break
        chosen.append(at)
    return call.replace(**{name: [call[name][at] for at in sorted(chosen)] for name in lists})
