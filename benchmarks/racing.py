"""Helpers that benchmarks share."""

import threading
import time
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dispatchguard
from dispatchguard.guards import process

NEWEST = "2.16.0"
# The warm-ups outlast the thousand calls after which trusted ops lose their hooks.
WARM = {"rounds": 6, "tries": 8, "warm_ups": 12}


class EmptyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def seconds(function, clock=time.perf_counter):
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else int
    synchronize()
    start = clock()
    function()
    synchronize()
    return clock() - start


def race(pairs, rounds=20, tries=1, warm_ups=1, summary=min, clock=time.perf_counter):
    """By name, the `summary` of the times of each pair of a context and a function."""
    times = {name: [] for name in pairs}
    for _ in range(rounds):
        for name, (context, function) in pairs.items():
            with context():  # entering it gives trusted ops their hooks back
                times[name] += [seconds(function, clock) for _ in range(warm_ups + tries)][warm_ups:]
    return {name: summary(each) for name, each in times.items()}


def shares(run_race, build, contexts, device):
    """The time that each context adds to `build()`'s work, where an empty mode adds 1."""
    contexts = {"plain": nullcontext, "empty": EmptyMode, **contexts}
    first = build()
    options = WARM | {"clock": time.perf_counter if device == "cuda" else time.process_time}
    if getattr(first, "never_repeats", False):
        # Each contender goes through the same lengths, and all its time counts, that of the checks too.
        pairs = {name: (context, build()) for name, context in contexts.items()}
        options |= {"rounds": 12, "tries": 4, "warm_ups": 8, "summary": lambda times: sum(times[len(times) // 2 :])}
    else:
        pairs = {name: (context, first) for name, context in contexts.items()}
    times = run_race(pairs, **options)
    plain, empty = times.pop("plain"), times.pop("empty")
    return {"empty mode / plain": empty / plain} | {name: (t - plain) / (empty - plain) for name, t in times.items()}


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
