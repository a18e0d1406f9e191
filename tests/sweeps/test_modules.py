"""Torch's module_db, optim_db and lazy modules give the CPU's answers under a guard. Also a script."""

import argparse
import random
import sys
from collections import defaultdict
from functools import partial

import harness
import pytest

from dispatchguard.probe.pool import Crash, Done

# What is known to differ from the CPU, by name and dtype, each with its cause.
KNOWN = {}


def test_a_few_modules_and_optimizers():
    names = "nn.BatchNorm1d,nn.LazyLinear,optim.Adam"
    assert "12 of 12 right" in harness.run_script(__file__, "--names", names, "--most", 3, "--workers", 1)


@pytest.mark.slow
def test_every_module_and_optimizer():
    assert " right" in harness.run_script(__file__)


def _list_names(channel):
    import module_trials

    channel.send(list(module_trials.CATALOGUE))


def _try(name, dtype_name, interceptor, most, channel):
    import module_trials
    import torch

    harness.start_worker()
    torch.manual_seed(0)
    dtype, runnable = getattr(torch, dtype_name), []
    trials = list(module_trials.CATALOGUE[name](dtype))
    for label, trial in random.Random(0).sample(trials, min(most or len(trials), len(trials))):
        channel.announce(f"{label}, on the CPU")
        try:
            runnable.append((label, trial, trial("cpu")))
        except (RuntimeError, ValueError, AssertionError):  # such as options that do not go together
            continue
    with harness.guarded(interceptor) as guard:
        for label, trial, expected in runnable:
            channel.announce(label)
            try:
                problem = module_trials.difference(trial("mps"), expected, dtype)
            except Exception as error:
                problem = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            channel.send(problem and f"{label}: {problem}")
    for alarm in harness.alarms_in(guard.report):
        channel.send(f"a false alarm: {alarm}")
    if not runnable:
        channel.send("the CPU ran no sample")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", type=harness.listed, default=(), help="such as nn.LSTM,optim.Adam")
    parser.add_argument("--dtypes", type=harness.listed, default=("float32", "float64"))
    parser.add_argument("--interceptors", type=harness.listed, default=harness.INTERCEPTORS)
    parser.add_argument("--most", type=int, help="samples of each")
    parser.add_argument("--workers", type=int, default=2)
    given = parser.parse_args()
    from dispatchguard.probe.workers import Workers

    harness.use_standin(required=False)
    verdicts = defaultdict(list)
    with Workers(simulate=True, processes=given.workers).pool() as pool:
        pool.tasks.append(_list_names)
        names, _ = (message for _, message in pool.results())
        if unknown := {*given.names} - {*names} or {*given.interceptors} - {*harness.INTERCEPTORS}:
            parser.error(f"unknown: {', '.join(unknown)}")
        for interceptor in given.interceptors:
            for dtype in given.dtypes:
                pool.tasks.extend(partial(_try, name, dtype, interceptor, given.most) for name in given.names or names)
        for task, message in pool.results():
            if isinstance(message, Crash):
                verdicts[task.args[:3]].append(f"{message.announced}: {message.how}: {message.said}")
            elif not isinstance(message, Done):
                verdicts[task.args[:3]].append(message)
    failing = {subject: problems for subject, each in sorted(verdicts.items()) if (problems := [*filter(None, each)])}
    for subject, problems in failing.items():
        cause = f" (known: {KNOWN[subject[:2]]})" if subject[:2] in KNOWN else ""
        print(f"FAIL {' '.join(subject)}: {len(problems)} of {len(verdicts[subject])}{cause}\n    {problems[0]}")
    print(f"{len(verdicts) - len(failing)} of {len(verdicts)} right, {sum(map(len, verdicts.values()))} samples")
    return any(subject[:2] not in KNOWN for subject in failing)


if __name__ == "__main__":
    sys.exit(main())
