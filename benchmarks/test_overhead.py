"""What the guard adds to healthy code, warm and with default options."""

import json
import os
import sys
import time
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from racing import NEWEST, WARM, beside_a_thread, enabled, guard_as_for, shares
from workloads import FULL_SIZE, WORKLOADS

import dispatchguard

TABLE = "overhead"
IN_A_KERNEL = """
import json, sys, threading
sys.path[:0] = {path!r}
from functools import partial
from racing import *
from workloads import WORKLOADS
contexts = dict(guarded=partial(enabled, guard_as_for(NEWEST)))
result = json.dumps([threading.active_count(), shares(race, partial(WORKLOADS[{name!r}], "mps"), contexts, "mps")])
"""


@pytest.mark.parametrize("name", WORKLOADS)
def test_on_the_device(race, figure, device, options, name):
    block, newest = dispatchguard.guard(**options), partial(enabled, guard_as_for(NEWEST, **options))
    contexts = {
        "guard()": lambda: block,
        "enable(), 2.13": partial(enabled, guard_as_for("2.13.0", **options)),
        "enable(), 2.16": newest,
        "2.16, with threads": partial(beside_a_thread, newest),
    }
    for column, share in shares(race, partial(WORKLOADS[name], device), contexts, device).items():
        figure(TABLE, name, column, share)


@pytest.mark.parametrize("name", ["Llama decoding", "Qwen3 decoding, bfloat16", "Llama training"])
def test_in_a_jupyter_kernel(benchmark, figure, name):
    pytest.importorskip("ipykernel")
    if not torch.backends.mps.is_built() or not (sys.platform == "darwin" or os.environ.get("STANDIN_MPS")):
        pytest.skip("needs an mps device from the start")
    from jupyter_client.manager import run_kernel

    with run_kernel() as kernel:
        code = IN_A_KERNEL.format(path=sys.path, name=name)
        execute = partial(kernel.execute_interactive, code, user_expressions={"result": "result"}, timeout=600)
        reply = benchmark.pedantic(execute, rounds=1)["content"]
    assert reply["status"] == "ok", reply
    threads, measured = json.loads(reply["user_expressions"]["result"]["data"]["text/plain"].strip("'"))
    assert threads > 5
    figure(TABLE, name, "2.16, in Jupyter", measured["guarded"])


@pytest.mark.parametrize("way", ["guard()", "enable()"])
@pytest.mark.parametrize("name", ["Llama decoding", "ResNet training"])
def test_the_reports_estimate(race, figure, device, options, name, way):
    work, guard = WORKLOADS[name](device), dispatchguard.guard(**options)
    context, estimates = (lambda: guard) if way == "guard()" else partial(enabled, guard), []

    def estimated():
        before = guard.report.overhead.seconds
        work()
        estimates.append(guard.report.overhead.seconds - before)

    times = race({"plain": work, "guarded": (context, estimated)}, **WARM, clock=time.process_time)
    figure("estimate", name, way, min(filter(None, estimates)) / (times["guarded"] - times["plain"]))


def test_on_the_cpu(race, figure, options):
    block = dispatchguard.guard(**options)
    contexts = {"guard()": lambda: block, "enable(), 2.16": partial(enabled, guard_as_for(NEWEST, **options))}
    for column, share in shares(race, partial(WORKLOADS["Llama decoding"], "cpu"), contexts, "cpu").items():
        figure(TABLE, "Llama decoding on the CPU", column, share)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", FULL_SIZE)
def test_full_size(race, figure, device, options, name):
    newest = partial(enabled, guard_as_for(NEWEST, **options))

    @contextmanager
    def with_a_table():
        with newest():
            table = torch.ones(4, dtype=torch.float64, device=device)
            yield
            del table

    contexts = {
        "plain": nullcontext,
        "enable(), 2.13": partial(enabled, guard_as_for("2.13.0", **options)),
        "enable(), 2.16": newest,
        "2.16, one float64 tensor alive": with_a_table,
    }
    work = FULL_SIZE[name](device)
    for context in contexts.values():  # the checks, before it is this process's turn
        with context():
            work()
    warm_ups = 2 if "decoding" in name else 12
    times = race({way: (context, work) for way, context in contexts.items()}, rounds=3, tries=5, warm_ups=warm_ups)
    for way in list(contexts)[1:]:
        figure("full-size", name, way, times[way] / times["plain"])
