"""Runs whole OpInfo entries under a guard, and compares what the user would see with the CPU."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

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


class _Verdict(NamedTuple):
    is_sparse: bool
    problem: str | None
    basis: str = "values"  # what could be compared


@dataclass
class Tally:
    """The samples of one entry in one dtype that the CPU can run."""

    right: Counter[str] = field(default_factory=Counter)  # by what could be compared
    failures: list[str] = field(default_factory=list)


class Subject(NamedTuple):
    entry: str
    dtype: str
    is_sparse: bool


@cache
def _guard(device: str, setting: Setting) -> AbstractContextManager[Any]:
    """The context for each run on the device. The CPU's own runs stay outside the mode."""
    if setting.interceptor == "mode":
        return dispatchguard.guard(device, setting.rules, setting.ignore)
    if setting.interceptor == "hooks":
        dispatchguard.enable(device, setting.rules, setting.ignore)
    return nullcontext()


@dataclass
class _Task:
    device: str
    setting: Setting
    entry: str
    dtype: str
    start: int = 0

    def __call__(self, channel: Channel) -> None:
        import opinfo_outcomes as outcomes

        from dispatchguard.probe import samples

        logging.getLogger("dispatchguard").setLevel(logging.ERROR)
        cases = samples.cases_of(self.entry, parse_dtype(self.dtype), self.setting.variants)
        guard = _guard(self.device, self.setting)
        for at, case in list(enumerate(cases))[self.start :]:
            channel.note((at, None))
            if (reference := samples.on_cpu(case, self.setting.backward)) is None:
                continue
            label = f"sample {at}, {case}"[:_MAX_QUOTED]
            channel.note((at, (case.is_sparse, label)))
            try:
                with guard:
                    actual = outcomes.fetched(case.run(self.device, reference[1]), self.device)
            except Exception as error:
                wait_for_device(self.device)
                channel.send(_Verdict(case.is_sparse, f"{label}: {type(error).__name__}: {first_line(error)}"))
                continue
            problem, basis = outcomes.compare(case, actual, reference[0])
            channel.send(_Verdict(case.is_sparse, problem and f"{label}: {problem}", basis))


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
                if message.note is None:
                    message = _Verdict(False, f"making the samples {message.how}: {message.said}")
                else:
                    at, on_device = message.note
                    pool.tasks.appendleft(replace(task, start=at + 1))
                    if on_device is None:  # the CPU itself has crashed
                        continue
                    message = _Verdict(on_device[0], f"{on_device[1]}: {message.how}: {message.said}")
            if isinstance(message, _Verdict):
                tally = tallies.setdefault(Subject(task.entry, task.dtype, message.is_sparse), Tally())
                if message.problem:
                    tally.failures.append(message.problem)
                else:
                    tally.right[message.basis] += 1
    return dict(sorted(tallies.items()))
