"""Plants faults that strike after harmless calls, and counts those that end in the CPU's answer. Also a script.

Five kinds have a trigger. In the other six the fault is always there, and the first calls cannot show it.
"""

import argparse
import os
import random
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext

import harness
import pytest

import dispatchguard

LEAST_SHARE = 0.95


def test_each_kind_of_fault_in_a_few_ops_is_mended():
    output = harness.run_script(__file__, "--kernels", "cumsum,index_add,uniform", "--draws", 1)
    assert output.count("| 100.0% | 100.0% |") == 11


@pytest.mark.slow
def test_nearly_every_fault_of_each_kind_is_mended():
    assert "| draw |" in harness.run_script(__file__)


def _plans(op, kinds, seed, draws):
    import trigger_plans

    few = {"rate": 3, "indices": 3, "draw": 3}  # kinds that few ops have are drawn more often
    seeds = [(kind, f"{seed} {op.kernel} {kind} {at}") for kind in kinds for at in range(draws * few.get(kind, 1))]
    found = [(kind, trigger_plans.first_that_fires(op, kind, random.Random(each))) for kind, each in seeds]
    return [(kind, plan) for kind, plan in found if plan]


def _problem(op, kind, plan, interceptor):
    """What is still wrong under a new guard with a new cache."""
    import trigger_plans

    trigger_plans.plant(op, plan)
    with tempfile.TemporaryDirectory() as os.environ["DISPATCHGUARD_CACHE"]:
        if interceptor == "hooks":
            dispatchguard.enable()  # it replaces the last, which is quicker than taking the hooks out between them
        try:
            with dispatchguard.guard() if interceptor == "mode" else nullcontext():
                return " and ".join(trigger_plans.wrong_calls(op, kind, plan))
        except Exception as error:
            return repr(error)[:200]
        finally:
            trigger_plans.plant(op, plan._replace(fault=""))


def _trials(op, kinds, given):
    plans = _plans(op, kinds, given.seed, given.draws)
    ways = sorted(given.interceptors, reverse=True)  # the mode first, while no hooks are in
    return [(kind, way, str(plan), _problem(op, kind, plan, way)) for way in ways for kind, plan in plans]


def sweep(given):
    """Rows of op, kind, interceptor, plan and what was still wrong. Each op has a process of its own."""
    from trigger_ops import DRAWS, OPS

    for op in OPS + DRAWS:
        if op.kernel in given.kernels or not given.kernels:
            kinds = [kind for kind in given.kinds if (kind == "draw") == (op in DRAWS)]
            yield from ((op, *row) for row in harness.in_child(_trials, op, kinds, given, seconds=600))


def main():
    os.environ["STANDIN_MPS"] = "allow"  # whether a fault fires is seen with no guard
    harness.use_standin()
    harness.prepare_to_fork()
    from trigger_plans import KINDS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=harness.listed, default=(), help="kernels to break: a,b")
    parser.add_argument("--kinds", type=harness.listed, default=tuple(KINDS))
    parser.add_argument("--interceptors", type=harness.listed, default=harness.INTERCEPTORS)
    parser.add_argument("--draws", type=int, default=1, help="faults of each kind in each op")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if unknown := {*given.kinds} - {*KINDS} or {*given.interceptors} - {*harness.INTERCEPTORS}:
        parser.error(f"unknown: {', '.join(unknown)}")
    planted, mended = Counter(), Counter()
    for op, kind, interceptor, plan, problem in sweep(given):
        planted[kind, interceptor] += 1
        mended[kind, interceptor] += not problem
        if problem:
            print(f"MISSED {kind} {interceptor} {op.kernel} {plan}: {problem}", flush=True)
    print(f"| kind | faults | {' | '.join(given.interceptors)} |\n" + "|---" * (2 + len(given.interceptors)) + "|")
    for kind in given.kinds:
        if count := planted[kind, given.interceptors[0]]:
            shares = [f"{mended[kind, each] / count:.1%}" for each in given.interceptors]
            print(f"| {kind} | {count} | {' | '.join(shares)} |")
    return not planted or any(mended[key] < LEAST_SHARE * count for key, count in planted.items())


if __name__ == "__main__":
    sys.exit(main())
