"""Runs whole OpInfo entries under a guard, and compares what the user would see with the CPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import harness

import dispatchguard
from dispatchguard._util import first_line
from dispatchguard.policy.ops.names import parse_dtype
from dispatchguard.probe.pool import Channel, Crash
from dispatchguard.probe.workers import Workers, entries_named, wait_for_device

_MAX_QUOTED = 300


class Setting(NamedTuple):
    interceptor: str = "mode"  # "mode" is guard(), "hooks" is enable(), "none" is the bare device
    rules: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    backward: bool = False
    variants: tuple[str, ...] = ()
    calls: int = 2  # a guard may treat the first call of a kind differently from the next
    most: int | None = None  # samples of an entry
    small_thresholds: bool = False
    checks: bool = True  # the first-call checks could mend a faulty remedy, and so hide it


class _Verdict(NamedTuple):
    is_sparse: bool
    problem: str | None
    basis: str = "values"  # what could be compared
    alarms: tuple[str, ...] = ()


@dataclass
class Tally:
    """The samples of one entry in one dtype that the CPU can run."""

    right: Counter[str] = field(default_factory=Counter)  # by what could be compared
    failures: list[str] = field(default_factory=list)
    alarms: list[str] = field(default_factory=list)  # where the guard's own check found the device wrong


class Subject(NamedTuple):
    entry: str
    dtype: str
    is_sparse: bool


@cache
def _guard(device: str, setting: Setting) -> tuple[AbstractContextManager[Any], dispatchguard.Report]:
    """The context for each run on the device, and its report. The CPU's own runs stay outside the mode."""
    if setting.interceptor == "none":
        return nullcontext(), dispatchguard.Report()
    start = dispatchguard.guard if setting.interceptor == "mode" else dispatchguard.enable
    ignore = setting.ignore + harness.lifted_ids(device, setting.interceptor)
    guard = start(device, setting.rules, ignore, verify=None if setting.checks else False)
    return guard if setting.interceptor == "mode" else nullcontext(), guard.report


@dataclass
class _Task:
    device: str
    setting: Setting
    entry: str
    dtype: str
    start: int = 0

    def __call__(self, channel: Channel) -> None:
        from dispatchguard.probe import samples

        harness.start_worker()
        cases = samples.cases_of(self.entry, parse_dtype(self.dtype), self.setting.variants, self.setting.most)
        _, report = _guard(self.device, self.setting)
        with harness.small_thresholds(self.setting.small_thresholds):
            for at, case in list(enumerate(cases))[self.start :]:
                channel.announce((at, None))
                if (reference := samples.on_cpu(case, self.setting.backward)) is None:
                    continue
                label = f"sample {at}, {case}"[:_MAX_QUOTED]
                channel.announce((at, (case.is_sparse, label)))
                problem, basis = self._judge(case, *reference)
                alarms = tuple(f"{label}: {alarm}" for alarm in harness.alarms_in(report))
                report.clear()
                channel.send(_Verdict(case.is_sparse, problem and f"{label}: {problem}", basis, alarms))

    def _judge(self, case: Any, expected: Any, backward: bool) -> tuple[str | None, str]:
        import opinfo_outcomes as outcomes

        for call in range(1, self.setting.calls + 1):
            try:
                with _guard(self.device, self.setting)[0]:
                    actual = outcomes.fetched(case.run(self.device, backward), self.device)
            except Exception as error:
                wait_for_device(self.device)
                return f"call {call}: {type(error).__name__}: {first_line(error)}", "values"
            problem, basis = outcomes.compare(case, actual, expected)
            if problem:
                return f"call {call}: {problem}", basis
        return None, basis


def sweep(
    workers: Workers, setting: Setting, dtypes: Sequence[str], names: Sequence[str] = (), only_lacking: bool = False
) -> dict[Subject, Tally]:
    """No `dtypes` means all. `only_lacking` keeps those that OpInfo lists for the CPU and not for the device."""
    tallies: dict[Subject, Tally] = {}
    with workers.pool() as pool:
        for listing in entries_named(pool, workers.device, names):
            known = listing.lacking if only_lacking else listing.dtypes
            wanted = sorted(known.intersection(dtypes) if dtypes else known)
            pool.tasks.extend(_Task(workers.device, setting, listing.name, dtype) for dtype in wanted)
        for task, message in pool.results():
            if isinstance(message, Crash):
                if message.announced is None:
                    message = _Verdict(False, f"making the samples {message.how}: {message.said}")
                else:
                    at, on_device = message.announced
                    pool.tasks.appendleft(replace(task, start=at + 1))
                    if on_device is None:  # the CPU itself has crashed
                        continue
                    message = _Verdict(on_device[0], f"{on_device[1]}: {message.how}: {message.said}")
            if isinstance(message, _Verdict):
                tally = tallies.setdefault(Subject(task.entry, task.dtype, message.is_sparse), Tally())
                tally.alarms += message.alarms
                if message.problem:
                    tally.failures.append(message.problem)
                else:
                    tally.right[message.basis] += 1
    return dict(sorted(tallies.items()))
