"""Plants faults in the stand-in's kernels, and counts those that a default guard mends. Also a script."""

import argparse
import os
import sys
from collections import defaultdict
from functools import partial

import harness
import pytest

from dispatchguard.probe.pool import Crash, Done

LEAST_SHARE = 0.95
_MOST_LEADS = 6


def test_faults_in_a_few_kernels_are_mended():
    output = harness.run_script(__file__, "--ops", "cumsum,mm", "--kernels", "cumsum,mm", "--workers", 1)
    assert "mode: 18 of 18 " in output
    assert "hooks: 18 of 18 " in output


@pytest.mark.slow
def test_nearly_every_fault_is_mended():
    assert "hooks: " in harness.run_script(__file__)


def _find_leads(entry, dtype, channel):
    import planted_faults

    channel.send(planted_faults.leads(entry, dtype, channel.announce))


def _plant(kernel, leads, given, channel):
    import planted_faults

    with harness.small_thresholds(given.small_thresholds):
        for verdict in planted_faults.verdicts(kernel, leads, given.interceptors, channel.announce):
            channel.send(verdict)


def sweep(given):
    """Rows of kernel, fault, interceptor and what was still wrong, for the faults that fire."""
    from dispatchguard.probe.workers import Workers, entries_named

    leads, rows = defaultdict(lambda: defaultdict(list)), []
    with Workers(processes=given.workers).pool() as pool:
        for listing in entries_named(pool, "mps", given.ops):
            dtypes = [dtype for dtype in ("float32", "int64", "complex64", "bool") if dtype in listing.dtypes]
            pool.tasks.extend(partial(_find_leads, listing.name, dtype) for dtype in dtypes[:1])
        for _, found in pool.results():
            for (kernel, condition), each in found.items() if isinstance(found, dict) else ():
                leads[kernel][condition] = sorted(leads[kernel][condition] + each)[:_MOST_LEADS]
        kernels = [kernel for kernel in sorted(leads) if kernel in given.kernels or not given.kernels][:: given.every]
        pool.tasks.extend(partial(_plant, kernel, dict(leads[kernel]), given) for kernel in kernels)
        for task, message in pool.results():
            if isinstance(message, Crash) and message.announced is None:
                print(f"not swept: {task.args[0]}, where the bare device {message.how}: {message.said}")
            elif isinstance(message, Crash):
                how, interceptor, label = message.announced
                rows.append((task.args[0], how, interceptor, f"{label}: {message.how}, and its other faults are left"))
            elif not isinstance(message, Done):
                rows.append((task.args[0], *message))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=harness.listed, default=(), help="OpInfo entries to take samples from: a,b")
    parser.add_argument("--kernels", type=harness.listed, default=(), help="kernels to break: a,b")
    parser.add_argument("--every", type=int, default=1, help="break only each nth kernel")
    parser.add_argument("--interceptors", type=harness.listed, default=harness.INTERCEPTORS)
    parser.add_argument("--small-thresholds", action="store_true", help="so that samples are checked by slices")
    parser.add_argument("--workers", type=int, default=2)
    given = parser.parse_args()
    if unknown := {*given.interceptors} - {*harness.INTERCEPTORS}:
        parser.error(f"unknown: {', '.join(unknown)}")
    os.environ["STANDIN_MPS"] = "allow"  # whether a fault fires is seen with no guard
    harness.use_standin()
    rows, missed = sweep(given), defaultdict(lambda: defaultdict(list))
    for kernel, how, interceptor, problem in sorted(row for row in rows if row[3]):
        missed[kernel][how].append((interceptor, problem))
    for kernel, faults in missed.items():
        names = [f"{how} ({', '.join(interceptor for interceptor, _ in each)})" for how, each in faults.items()]
        print(f"MISSED {kernel}: {'; '.join(names)}\n    {next(iter(faults.values()))[0][1]}")
    shares = []
    for interceptor in given.interceptors:
        own = [row for row in rows if row[2] == interceptor]
        mended, kernels = sum(not row[3] for row in own), {row[0] for row in own}
        shares.append(mended / max(len(own), 1))
        print(f"{interceptor}: {mended} of {len(own)} faults in {len(kernels)} kernels mended, {shares[-1]:.1%}")
    return min(shares) < LEAST_SHARE


if __name__ == "__main__":
    sys.exit(main())
