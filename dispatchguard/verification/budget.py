"""The time that checks of new shapes may take."""

from __future__ import annotations

from time import perf_counter

FIRST_SECONDS = 3.0
SHARE = 0.02


class Budget:
    """Grants FIRST_SECONDS at once, and then SHARE of the running time, so that ever new sizes cost little."""

    def __init__(self) -> None:
        self._reopens = -float("inf")  # when there is time again

    def is_spent(self) -> bool:
        return perf_counter() < self._reopens

    def charge(self, seconds: float) -> None:
        # An idle program saves up no more than it began with.
        self._reopens = max(self._reopens, perf_counter() - FIRST_SECONDS / SHARE) + seconds / SHARE
