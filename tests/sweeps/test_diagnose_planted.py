"""How many planted faults `dispatchguard diagnose` names rightly, with a program that shows them.

Each strikes by value, by chance (one call in a hundred) or from a late step, in a forward or a backward op.
"""

import argparse
import itertools
import os
import re
import runpy
import sys
import tempfile
import time
from collections import Counter, deque
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import harness
import jobs
import pytest

KINDS = ("value", "chance", "late")
OPS = {
    "transformer": "linear bmm gelu native_layer_norm _softmax "
    "linear_backward gelu_backward native_layer_norm_backward _softmax_backward_data",
    "convnet": "_mps_convolution native_batch_norm silu avg_pool2d "
    "mps_convolution_backward native_batch_norm_backward silu_backward avg_pool2d_backward",
}
GOAL = 0.95


def _fails(program, most_runs=sys.maxsize):
    try:
        with redirect_stdout(None):
            runpy.run_path(str(program), {"range": lambda runs: range(min(runs, most_runs))})
    except AssertionError:
        return True
    return False


def trial(scratch, model, op, kind, seed):
    import faulty_training
    from diagnosed import diagnose

    import dispatchguard
    from dispatchguard.diagnosis import answer

    answer.tell = lambda text: text.startswith("\n") and print(text, file=sys.__stderr__)  # no progress
    with harness.guarded("hooks", verify=False):
        bound = faulty_training.bound_for(model, op, kind, seed)
    fault = faulty_training.planted = faulty_training.Fault(op, kind, seed, bound)
    text = diagnose(folder := tempfile.mkdtemp(dir=scratch), faulty_training.__file__, model, str(seed))()
    dispatchguard.disable()
    path, is_backward = fault.first_strike
    module = re.search(r"module: +(?:(\S+) \()?", text)
    is_named = text.startswith("dispatchguard: The device is wrong.") and f"op:      aten.{op}." in text
    is_placed = bool(module) and (module[1] or "") == path and ("pass:    backward" in text) == is_backward
    programs = list(Path(folder).glob("*/reproduce.py"))
    fault.sizes.clear()  # as in a new process
    shows = len(programs) == 1 and _fails(programs[0])
    fault.library._destroy()
    checks = {"op": is_named, "module": is_placed, "fails": shows, "passes": shows and not _fails(programs[0], 3)}
    yield {"missed": [name for name, holds in checks.items() if not holds], "path": path, "answer": text}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", type=harness.listed, default=KINDS)
    parser.add_argument("--ops", type=harness.listed, default=())
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    given, right, tried = parser.parse_args(), Counter(), Counter()
    harness.use_standin()
    with tempfile.TemporaryDirectory() as scratch:
        ops = [(model, op) for model, names in OPS.items() for op in names.split() if op in (given.ops or [op])]
        cases = [(*pair, kind) for _, pair, kind in itertools.product(range(given.seeds), ops, given.kinds)]
        queue = deque(jobs.Job(" ".join(case), partial(trial, scratch, *case, at)) for at, case in enumerate(cases))
        context = jobs.context_for("mps", ["torch._dynamo", "dispatchguard.diagnosis.answer"])
        for job, record in jobs.results(queue, context, given.workers, time.monotonic() + 3600):
            if record.get("end") != "done":
                tried[kind := job.name.split()[-1]] += 1
                right[kind] += (is_right := record.get("missed") == [])
                if not is_right:
                    print(f"MISSED {job.name}:", *(f"{key}: {value}" for key, value in record.items()), flush=True)
    print(", ".join(f"{kind}: {right[kind]} of {tried[kind]}" for kind in tried))
    print(f"{right.total()} of {tried.total()} named, with a program that fails under the fault and passes without")
    return right.total() < GOAL * tried.total()


@pytest.mark.slow
def test_planted_faults_are_named():
    assert "6 of 6 named" in harness.run_script(__file__, "--ops", "gelu,mps_convolution_backward")


if __name__ == "__main__":
    sys.exit(main())
