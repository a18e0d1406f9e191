"""What events cost, and what the user can do about it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import count
from time import perf_counter
from typing import NamedTuple

from dispatchguard.report.events import Event

# A program that loses less than either is healthy: first calls alone can take a few tenths of a second.
_NOTICEABLE_SHARE = 0.1
_NOTICEABLE_SECONDS = 0.5
_MOST_OF_THE_TIME = 0.5
_MANY_FALLBACKS = 100

LOWER_FLOAT64 = (
    'If float32 is precise enough, float64="float32" (DISPATCHGUARD_FLOAT64=float32) keeps that work on the device.'
)
REPLACE_OP = "An op without a kernel costs much of the time: try a newer torch, another op, or fewer and larger calls."
USE_CPU = 'Most of the time went to CPU fallbacks: device="cpu" would probably be faster.'
ADVICE = (LOWER_FLOAT64, REPLACE_OP, USE_CPU)


# What one intercepted call costs inside a model, in steps of the loop in `_seconds_per_call`. benchmarks/ checks it.
_STEPS_PER_CALL = 250

_calls = count()
count_call = _calls.__next__  # each interceptor calls this for each op, so it must run no Python


def calls_so_far() -> int:
    """Of the whole process."""
    return int(repr(_calls).removeprefix("count(").removesuffix(")"))


@cache
def _seconds_per_call() -> float:
    """Timing each call would cost as much again, and most of its cost lies in torch. So Python's speed stands in."""

    def seconds_per_step() -> float:
        started = perf_counter()
        for step in range(200):
            hash((step, step))
        return (perf_counter() - started) / 200

    return _STEPS_PER_CALL * min(seconds_per_step() for _ in range(10))


class Overhead(NamedTuple):
    """Roughly what the guard cost, apart from its interventions."""

    calls: int = 0  # that were intercepted
    seconds: float = 0.0  # an estimate for those, and the measured time of the checks

    @classmethod
    def of(cls, calls: int, seconds_in_checks: float) -> Overhead:
        return cls(calls, calls * _seconds_per_call() + seconds_in_checks) if calls else cls()

    def plus(self, other: Overhead) -> Overhead:
        return Overhead(self.calls + other.calls, self.seconds + other.seconds)

    def text(self, seconds_in_checks: float, elapsed: float | None) -> str:
        of_all = f", {share(self.seconds, elapsed):.0%} of the time" if elapsed else ""
        checks = f", and {seconds_in_checks:.2f} s of checks" if seconds_in_checks >= 0.005 else ""
        calls = f"{self.calls:,} intercepted call{'s' * (self.calls != 1)}"
        return f"The guard itself cost roughly {self.seconds:.2f} s{of_all}: {calls}{checks}."


class Cost(NamedTuple):
    seconds: float
    calls: int
    bytes_moved: int


def cost_of(events: Sequence[Event]) -> Cost:
    return Cost(sum(e.seconds for e in events), sum(e.count for e in events), sum(e.bytes_moved for e in events))


def by_line(events: Iterable[Event]) -> list[list[Event]]:
    """The events of each source line, the costliest line first."""
    lines: dict[tuple[str, str], list[Event]] = {}
    for event in events:
        lines.setdefault((event.file, event.location), []).append(event)
    return sorted(lines.values(), key=cost_of, reverse=True)


def fallbacks(events: Iterable[Event]) -> list[Event]:
    return [event for event in events if event.action == "cpu"]


def share(seconds: float, elapsed: float | None) -> float:
    return min(seconds / elapsed, 1.0) if elapsed else 0.0  # threads can spend more than the clock shows


def is_noticeable(events: Sequence[Event], elapsed: float | None) -> bool:
    seconds = cost_of(events).seconds
    return seconds >= _NOTICEABLE_SECONDS and share(seconds, elapsed) >= _NOTICEABLE_SHARE


def advice(events: Iterable[Event], elapsed: float | None) -> list[str]:
    on_cpu = fallbacks(events)
    cost = cost_of(on_cpu)
    is_telling = cost.calls >= _MANY_FALLBACKS or cost.seconds >= _NOTICEABLE_SECONDS
    applies = {
        LOWER_FLOAT64: any(event.rule == "mps-float64" for event in on_cpu),
        REPLACE_OP: is_noticeable([event for event in on_cpu if event.rule == "missing-kernel"], elapsed),
        USE_CPU: is_telling and share(cost.seconds, elapsed) >= _MOST_OF_THE_TIME,
    }
    return [text for text in ADVICE if applies[text]]
