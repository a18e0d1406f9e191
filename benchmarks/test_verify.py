"""What `verify` costs once warm, beside the same guard with nothing trusted."""

from functools import partial

import pytest
from racing import enabled
from test_verify_models import WORKLOADS

import dispatchguard
from dispatchguard.policy.rules.loading import load


@pytest.mark.parametrize("way", ["guard()", "enable()"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_warm_verify(race, figure, device, workload, way):
    build, use = WORKLOADS[workload]
    work = partial(use, build().to(device), device)
    untrusted = [trust.id for trust in load(device).pack.trust]
    guards = {verify: dispatchguard.guard(device, ignore=untrusted, verify=verify) for verify in (False, True)}
    protect = enabled if way == "enable()" else lambda guard: guard
    rounds = 15 if device == "cuda" else 3  # elsewhere the arithmetic is the CPU's, and takes seconds
    times = race({str(verify): (partial(protect, guard), work) for verify, guard in guards.items()}, rounds)
    assert [event for event in guards[True].report.events if event.rule == "verify"] == []
    figure("verify", workload, way, times["True"] / times["False"])
