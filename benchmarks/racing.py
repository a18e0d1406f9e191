"""Helpers that benchmarks share."""

import threading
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


def guard_as_for(release, **options):
    """A guard whose packs hold as they would on another torch release."""
    guard = dispatchguard.guard(**options)
    for_target = guard._policy
    guard._policy = lambda target: for_target(target._replace(torch=release))
    return guard


@contextmanager
def beside_a_thread(context):
    """An idle one is enough to keep every hook in."""
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    try:
        with context():
            yield
    finally:
        done.set()
        thread.join()
