"""Random sequences of guards, options, threads, interrupts and processes over one cache. Also a script.

A healthy device must give the CPU's answers and no finding. With a fault, every guard that checks must give them too.
"""

import argparse
import ast
import itertools
import random
import sys
import tempfile
import time

import harness
import pytest
from histories import KERNELS, History, ordered_pairs, random_history, simpler


def test_some_histories_end_well():
    assert harness.run_script(__file__, "--count", 6, "--pairs", 4).endswith("0 of 10 histories failed\n")


def test_a_wrong_answer_fails_a_history():
    from standin.running import child_on_standin

    history = [("copy_", "scaled")], [[("disable",), ("guard", {}, [("work", "cumsum", 8, "usual", 1)])]]
    child = child_on_standin(__file__, "--replay", history)
    assert child.returncode == 1
    assert "cumsum of 8 is wrong" in child.stdout


@pytest.mark.slow
def test_every_pair_of_guards_and_two_minutes_of_histories_end_well():
    assert "0 of " in harness.run_script(__file__, "--minutes", 2, "--pairs", 10_000)


def failure_of(history):
    from replay import run_process

    # What earlier processes have stored shows in this one.
    works = [("work", name, length, "usual", 1) for name, kernel in KERNELS.items() for length in (8, 33)]
    broken = {kernel for kernel, _ in history.faults}
    works = [work for work in works if KERNELS[work[1]] in broken or (not broken and work[1] in str(history))]
    is_odd = len(str(history)) % 2
    last = [("guard", {}, works)] if is_odd else [("enable", {}), *works]
    with tempfile.TemporaryDirectory() as folder:
        for at, steps in enumerate([*history.processes, last]):
            try:
                harness.in_child(run_process, history.faults, steps, folder, seconds=60)
            except harness.ChildError as error:
                return f"process {at}{f', {last},' if steps is last else ''} failed: {error}"
    return None


def shrunk(history, failure, seconds):
    deadline = time.monotonic() + seconds
    while True:
        for processes in simpler(history.processes):
            if time.monotonic() > deadline:
                return history, failure
            if again := failure_of(smaller := history._replace(processes=processes)):
                history, failure = smaller, again
                break
        else:
            return history, failure


def histories(given):
    if given.replay:
        yield History(*given.replay)
        return
    pairs = list(ordered_pairs())
    yield from random.Random(given.seed).sample(pairs, min(given.pairs, len(pairs)))
    deadline = time.monotonic() + 60 * given.minutes
    for seed in itertools.count(given.seed):
        if seed - given.seed >= given.count and time.monotonic() >= deadline:
            return
        yield random_history(seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=0, help="random histories, at least")
    parser.add_argument("--minutes", type=float, default=0, help="go on with random histories for this long")
    parser.add_argument("--pairs", type=int, default=0, help="ordered pairs of guards, at most")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink", type=float, default=5, help="seconds to spend on simplifying each failure")
    parser.add_argument("--replay", type=ast.literal_eval, help="a history, as a failure prints it")
    given = parser.parse_args()
    if not (given.count or given.minutes or given.pairs or given.replay):
        parser.error("name --count, --minutes, --pairs or --replay")
    harness.use_standin()
    harness.prepare_to_fork()
    count = failures = 0
    for history in histories(given):
        count += 1
        if failure := failure_of(history):
            failures += 1
            history, failure = shrunk(history, failure, 0 if given.replay else given.shrink)
            lines = failure.strip().splitlines()
            print(
                f'--replay "{tuple(history)}"', *(lines if given.replay else {lines[0]: 0, lines[-1]: 0}), sep="\n    "
            )
            sys.stdout.flush()
    print(f"{failures} of {count} histories failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
