"""What `verify` costs once warm, beside the same guard with nothing trusted: `pytest benchmarks/test_verify.py -s`."""

import time
from contextlib import contextmanager

import pytest
import torch

import dispatchguard
from dispatchguard import simulator
from dispatchguard.guards import process
from dispatchguard.policy.loading import load

pytest.importorskip("transformers")
from test_verify_models import WORKLOADS

ROUNDS = 15


@contextmanager
def enabled(guard):
    """`enable()` for a guard that exists, and so stays warm."""
    process.set(guard)
    try:
        yield
    finally:
        dispatchguard.disable()


@pytest.mark.parametrize("interceptor", ["mode", "hooks"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_warm_verify(benchmark, workload, interceptor):
    device = "cuda" if torch.cuda.is_available() else "mps"
    if device == "mps":
        simulator.install_if_needed()
    build, use = WORKLOADS[workload]
    model = build().to(device)
    untrusted = [trust.id for trust in load(device).pack.trust]
    guards = {verify: dispatchguard.guard(device, ignore=untrusted, verify=verify) for verify in (False, True)}
    seconds = {False: [], True: []}

    def run(verify):
        with guards[verify] if interceptor == "mode" else enabled(guards[verify]):
            start = time.perf_counter()
            use(model, device).cpu()
            seconds[verify].append(time.perf_counter() - start)

    # The peer runs before each round, so that a change in the machine's load falls on both.
    benchmark.pedantic(run, setup=lambda: run(False) or ((True,), {}), rounds=ROUNDS, warmup_rounds=3)
    ratio = benchmark.extra_info["verify / peer"] = min(seconds[True]) / min(seconds[False])
    print(
        f"\n{workload}, {interceptor}: {ratio:.3f} of {min(seconds[False]) * 1e3:.1f} ms; cold {seconds[True][0]:.1f} s"
    )
    assert [event for event in guards[True].report.events if event.rule == "verify"] == []
