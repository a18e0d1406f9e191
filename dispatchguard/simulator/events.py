"""Events for `torch.Event` and `torch.mps.Event`. A job is over when its call returns, so an event is a timestamp."""

from __future__ import annotations

import itertools
import time

import torch

from dispatchguard.simulator import memory


class Event(torch.Event):
    """A CPU event that reports `mps`. Torch has no way to define a device's event in Python."""

    recorded_at: float | None = None

    def __new__(cls, *args: object, **options: object) -> Event:
        return super().__new__(cls, "cpu")

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return memory.device()

    def record(self, stream: object = None) -> None:
        self.recorded_at = time.perf_counter()

    def wait(self, stream: object = None) -> None:
        """No job is ever pending."""

    def synchronize(self) -> None:
        """No job is ever pending."""

    def query(self) -> bool:
        return True

    def elapsed_time(self, other: Event) -> float:  # type: ignore[override]
        if self.recorded_at is None or other.recorded_at is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (other.recorded_at - self.recorded_at)


# `torch.mps.Event` refers to its event by a positive number.
BY_NUMBER: dict[int, Event] = {}
_numbers = itertools.count(1)


def acquire(enable_timing: bool) -> int:
    number = next(_numbers)
    BY_NUMBER[number] = Event()
    return number
