"""What `verify` costs once warm, beside the same guard with nothing trusted: `pytest benchmarks/test_verify.py -s`."""

import time
from contextlib import contextmanager
from statistics import median

import pytest
import torch

import dispatchguard
from dispatchguard import simulator
from dispatchguard.guards import process
from dispatchguard.policy.loading import load

pytest.importorskip("transformers")
from test_verify_models import WORKLOADS

ROUNDS, WARM_UP = 40, 3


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
    benchmark.pedantic(run, setup=lambda: run(False) or ((True,), {}), rounds=ROUNDS, warmup_rounds=WARM_UP)
    pairs = list(zip(seconds[True], seconds[False], strict=True))[WARM_UP:]
    ratio = benchmark.extra_info["verify / peer"] = median(ours / peer for ours, peer in pairs)
    peer, cold = median(seconds[False]), seconds[True][0]
    print(f"\n{workload}, {interceptor}: {ratio:.3f} of {peer * 1e3:.1f} ms; cold {cold:.1f} s")
    assert [event for event in guards[True].report.events if event.rule == "verify"] == []
