"""Helpers that benchmarks share."""

from contextlib import contextmanager

import dispatchguard
from dispatchguard.guards import process


@contextmanager
def enabled(guard):
    """`enable()` for a guard that exists, and so stays warm."""
    process.set(guard)
    try:
        yield
    finally:
        dispatchguard.disable()


def repeated(function, times):
    def run():
        for _ in range(times):
            function()

    return run
